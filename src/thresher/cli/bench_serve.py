"""`thresher bench --serve`"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from urllib.error import HTTPError

from thresher.bench.comparison import Comparison, over_starts
from thresher.bench.server import Server
from thresher.bench.serving import DECODE_TOKENS, SHORTEST_HISTORY, Kind, Texts, bench_serving
from thresher.cli import output
from thresher.errors import ThresherError
from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.serve import stock_server, thresher_server, with_graphs
from thresher.models.config import ModelConfig

MEMORY_SHARE = 0.4
"""Two servers share the GPU."""


@dataclass(frozen=True)
class Wanted:
    """The flags that say what to time, and for how long."""

    requests: int
    kinds: list[Kind]
    seconds: int
    starts: int


def _flags(config: ModelConfig, length: int, requests: int, given: list[str]) -> list[str]:
    shape, max_len = config.attention, length + DECODE_TOKENS
    token_bytes = 4 * shape.num_layers * shape.num_kv_heads * shape.head_dim
    # A fixed cache, since each server would count the other's memory as its own. It has room
    # for the key copy.
    cache_bytes = int(1.25 * requests * max_len * token_bytes)
    return [
        *("--max-model-len", str(max_len), "--kv-cache-memory-bytes", str(cache_bytes)),
        *("--gpu-memory-utilization", str(MEMORY_SHARE)),
        *with_graphs(config, given),  # they speed up stock vLLM too
    ]


@contextmanager
def _running(own: Server, stock: Server, stock_first: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for server in (stock, own) if stock_first else (own, stock):
            stack.enter_context(server)
        own.wait()
        stock.wait()
        try:
            yield
        except HTTPError as error:
            name, server = ("thresher", own) if own.answered(error) else ("vllm", stock)
            raise ThresherError(f"{name} serve failed: {server.cause_of(error)}") from None


def run(
    config: ModelConfig, settings: Options, texts: Texts, given: list[str], wanted: Wanted
) -> list[Comparison]:
    """Each figure is also noted as it comes, since a later case or start may fail."""
    flags, by_start = _flags(config, len(texts[0]), wanted.requests, given), []
    for start in range(wanted.starts):
        own = Server(*thresher_server(config.name, flags, settings))
        stock = Server(*stock_server(config.name, flags))
        output.note(f"Starting both servers, {start + 1} of {wanted.starts}.")
        with _running(own, stock, stock_first=bool(start % 2)):
            rows = bench_serving(
                own, stock, texts, wanted.requests, output.track, wanted.kinds, wanted.seconds
            )
            by_start.append(list(map(_noted, rows)))
        if not by_start[-1]:
            raise ThresherError(
                f"--case {Kind.NEXT_TURN} needs --length over {SHORTEST_HISTORY} and prefix "
                "caching; try --vllm-flags=--enable-prefix-caching"
            )
    return [over_starts(rows) for rows in zip(*by_start, strict=True)]


def _noted(row: Comparison) -> Comparison:
    output.note(f"{row.case}: {row.speedup:.3f}x, {row.ms:.3f} / {row.peer_ms:.3f} ms")
    return row


def print_rows(results: list[Comparison]) -> None:
    headers = ["case", "skipped", "ms", "stock vLLM ms", "speed-up", "±"]
    rows = [[*output.timing_cells(row), f"{row.speedup_error:.3f}"] for row in results]
    if any(len(row.starts) > 1 for row in results):
        headers.append("worst and best start")
        for cells, row in zip(rows, results, strict=True):
            speedups = [start.speedup for start in row.starts]
            cells.append(f"{min(speedups):.2f}x, {max(speedups):.2f}x")
    output.print_table(headers, rows)
