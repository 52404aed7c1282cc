"""The tables of quality, as text cells."""

from collections.abc import Iterator
from typing import Any

from thresher.calibration.evaluate import Evaluation
from thresher.calibration.live import Comparison
from thresher.policy.record import Quality
from thresher.policy.speed import Speed

HEADERS = (
    "\ntokens",
    "prefill\nskipped",
    "decode\nskipped",
    "prefill\nKL",
    "decode\nKL",
    "answer\nKL",
    "top-1\nagreement",
    "perplexity\nsparse / dense",
    "recall\nsparse / dense",
)
KIND_HEADERS = "\ntext", "\ntokens", *HEADERS[1:5], "both\nKL", ""
TASK_HEADERS = (
    "\ntask",
    "\ntokens",
    "score\nsparse / dense",
    "difference\nin points",
    "answer\nKL",
    "floor's\ndifference",
    "floor's\nanswer KL",
)
GENERATION_HEADERS = (
    "\ntokens",
    "tokens\nwritten",
    "tokens\njudged",
    "KL in\nfirst",
    "KL in\nlast",
    "",
)
LIVE_HEADERS = (
    "tokens,\nat most",
    *HEADERS[1:3],
    *HEADERS[5:7],
    "same\nanswers",
    "first token, ms\nsparse / dense",
    "output token, ms\nsparse / dense",
    "",
)

KL_NAMES = "prefill_kl", "decode_kl", "answer_kl"
OVER = "over budget"


def recall_cell(recall: float, dense_recall: float, questions: int) -> str:
    return f"{recall:.1%} / {dense_recall:.1%} of {questions}" if questions else "-"


def kl_cell(kl: float | None, error: float) -> str:
    return "-" if kl is None else f"{kl:.4f}" + (f" ± {error:.4f}" if error else "")


def cells(row: Quality) -> list[str]:
    return [
        str(row.length),
        f"{row.prefill_sparsity:.1%}",
        f"{row.decode_sparsity:.1%}",
        *(kl_cell(getattr(row, name), row.error(name)) for name in KL_NAMES),
        f"{row.top1_agreement:.1%}",
        f"{row.perplexity:.2f} / {row.dense_perplexity:.2f}",
        recall_cell(row.recall, row.dense_recall, row.questions),
    ]


def speed_table(speed: Speed) -> tuple[list[str], list[list[str]]]:
    """Headers and rows. A batch that the cache did not hold has a dash."""
    output = {(gain.length, gain.requests): gain for gain in speed.output_token}
    counts = sorted({requests for _, requests in output})
    headers = [f"output token,\n{n} request{'s' * (n > 1)}" for n in counts]
    rows = [
        [str(gain.length), str(gain), *(str(output.get((gain.length, n), "-")) for n in counts)]
        for gain in speed.first_token
    ]
    return ["\ntokens", "first\ntoken", *headers], rows


def _kl(figures: dict[str, Any], name: str) -> str:
    return kl_cell(figures[name], figures["errors"][name])


def _difference(figures: dict[str, Any]) -> str:
    difference, error = figures["recall_difference"], figures["errors"]["recall_difference"]
    return f"{100 * difference:+.1f} ± {100 * error:.1f}" if figures["questions"] else "-"


def _with_floor(result: Evaluation) -> Iterator[tuple[str, Evaluation]]:
    yield str(result.quality.length), result
    if result.floor:
        yield "floor", result.floor


def length_rows(result: Evaluation, budget: float | None) -> Iterator[list[str]]:
    """Under HEADERS and one more column, for the mark."""
    for name, own in _with_floor(result):
        row = cells(own.quality)
        yield [name, *row[1:], OVER * (own is result and "kl" in own.over(budget))]


def kind_rows(result: Evaluation, budget: float | None) -> Iterator[list[str]]:
    for kind, kl in (result.quality.kinds or {}).items():
        mark = OVER * (f"kinds.{kind}" in result.over(budget))
        yield [kind, *cells(result.by_kind[kind])[:5], f"{kl:.4f}", mark]


def task_rows(result: Evaluation) -> Iterator[list[str]]:
    def with_all(own: Evaluation | None) -> dict[str, dict[str, Any]]:
        return own.tasks | {"all": own.to_json()} if own and own.tasks else {}

    floors = with_all(result.floor)
    for task, own in with_all(result).items():
        score = recall_cell(own["recall"], own["dense_recall"], own["questions"])
        row = [task.replace("_", " "), str(result.quality.length), score]
        for figures in own, floors.get(task):
            row += [_difference(figures), _kl(figures, "answer_kl")] if figures else ["-", "-"]
        yield row


def generation_rows(result: Evaluation, budget: float | None) -> Iterator[list[str]]:
    for name, own in _with_floor(result):
        if figures := own.generation:
            sizes = str(figures["tokens"]), str(figures["judged_tokens"])
            mark = OVER * (own is result and "generation.last_kl" in own.over(budget))
            yield [name, *sizes, _kl(figures, "first_kl"), _kl(figures, "last_kl"), mark]


def live_cells(row: Comparison, budget: float) -> list[str]:
    times = (
        "{ms:.1f} / {dense_ms:.1f}, {speedup:.2f}x".format_map(own) if own else "-"
        for own in (row.first_token, row.output_token)
    )
    return [
        str(row.length),
        f"{row.prefill_sparsity:.1%}",
        f"{row.decode_sparsity:.1%}",
        kl_cell(row.kl, row.errors["kl"]),
        f"{row.top1_agreement:.1%}",
        f"{row.same_answers} of {row.texts}",
        *times,
        OVER * (row.kl > budget),
    ]
