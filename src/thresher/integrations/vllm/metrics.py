"""Adds the workers' counts to the server's /metrics page, and serves the operator's switch."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from thresher.integrations.vllm import compat, switch
from thresher.integrations.vllm.options import Options
from thresher.policy.rule import Phase

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]
Sample = tuple[str, dict[str, str], int]

SEEN, SKIPPED = "thresher_tiles_seen_total", "thresher_tiles_skipped_total"
TAKEN, PASSED = "thresher_tokens_taken_total", "thresher_tokens_passed_through_total"
ALL_DENSE = "thresher_switched_to_dense"
DSA_COUNTER, DSA_OPERATIONS = "thresher_dsa_tokens_total", ("indexer", "attention")
MEANINGS = {
    SEEN: "Causal attention tiles of the requests that Thresher took.",
    SKIPPED: "Attention tiles that Thresher skipped.",
    TAKEN: "Tokens that Thresher's kernels attended for.",
    PASSED: "Tokens left to vLLM's own kernel, by reason.",
    ALL_DENSE: "1 while the operator's switch makes every new request dense.",
    DSA_COUNTER: "Tokens that Thresher ran, summed over layers and ranks.",
}


def _samples(ranks: Sequence[dict[str, Any]]) -> Iterator[Sample]:
    """From each rank's `Worker.counts`."""
    for column, name in enumerate((SEEN, SKIPPED)):
        for phase in Phase:
            yield name, {"phase": phase.value}, sum(rank[phase][column] for rank in ranks)
    # All ranks see the same tokens, but a pipeline's stage may have no layer of ours.
    tokens = dict(min((rank["tokens"] for rank in ranks), key=lambda own: own["unsupported"]))
    yield TAKEN, {}, tokens.pop("taken")
    for reason, count in tokens.items():
        yield PASSED, {"reason": reason}, count


def _dsa_samples(ranks: Sequence[dict[str, Any]]) -> Iterator[Sample]:
    for name in DSA_OPERATIONS:
        yield DSA_COUNTER, {"operation": name}, sum(rank[name] for rank in ranks)


def exposition(model: str, engines: Mapping[int, Sequence[Sample]]) -> str:
    """Prometheus' text format, with the labels of vLLM's own metrics."""
    lines: dict[str, list[str]] = {}
    for engine, samples in engines.items():
        for name, own, value in samples:
            kind = "counter" if name.endswith("_total") else "gauge"
            labels = {"engine": str(engine), "model_name": model} | own
            pairs = (f"{k}={json.dumps(text, ensure_ascii=False)}" for k, text in labels.items())
            head = [f"# HELP {name} {MEANINGS[name]}", f"# TYPE {name} {kind}"]
            lines.setdefault(name, head).append(f"{name}{{{','.join(pairs)}}} {value}")
    return "".join(f"{line}\n" for family in lines.values() for line in family)


class Middleware:
    """ASGI. Counts are fetched from the devices when the page is asked for, never per step."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        dsa = Options.current().dsa
        self._app, self._samples = app, _dsa_samples if dsa else _samples
        self._has_switch = Options.are_set() and not dsa

    @staticmethod
    async def _ask(client: Any, method: str) -> dict[int, Any]:
        return await compat.call_engines(client, "collective_rpc", "thresher", None, (method,))

    async def _page(self, client: Any) -> bytes:
        counts = await self._ask(client, "counts")
        engines = {engine: list(self._samples(ranks)) for engine, ranks in counts.items()}
        for engine, dense in (await switch.states(client) if self._has_switch else {}).items():
            engines[engine].append((ALL_DENSE, {}, int(dense)))
        return exposition(client.model_config.served_model_name, engines).encode()

    async def __call__(self, scope: Message, receive: Callable[..., Any], send: Send) -> None:
        client = getattr(scope["app"].state, "engine_client", None)
        path = scope["path"].rstrip("/") if client and scope["type"] == "http" else ""
        if client and scope["type"] == "lifespan":
            await self._ask(client, "reset")  # warm-up runs are no traffic
        if self._has_switch and path.removeprefix(scope.get("root_path", "")) == switch.PATH:
            return await switch.serve(scope, receive, send)
        if not path.endswith("/metrics"):
            return await self._app(scope, receive, send)
        extra = await self._page(client)

        async def append(message: Message) -> None:
            nonlocal extra
            if message["type"] == "http.response.start":
                extra = extra if message["status"] == 200 else b""
                message["headers"] = [
                    h for h in message["headers"] if h[0].lower() != b"content-length"
                ]
            elif not message.get("more_body"):
                message["body"] = message.get("body", b"") + extra
            await send(message)

        # Without these headers the page comes as plain, uncompressed text.
        headers = [header for header in scope["headers"] if not header[0].startswith(b"accept")]
        await self._app(scope | {"headers": headers}, receive, append)
