"""The table of quality by length, as text cells."""

from thresher.policy.record import Quality

HEADERS = (
    "\ntokens",
    "prefill\nskipped",
    "decode\nskipped",
    "prefill\nKL",
    "decode\nKL",
    "top-1\nagreement",
    "perplexity\nsparse / dense",
    "recall\nsparse / dense",
)


def recall_cell(recall: float, dense_recall: float, questions: int) -> str:
    return f"{recall:.1%} / {dense_recall:.1%} of {questions}" if questions else "-"


def cells(row: Quality) -> list[str]:
    return [
        str(row.length),
        f"{row.prefill_sparsity:.1%}",
        f"{row.decode_sparsity:.1%}",
        f"{row.prefill_kl:.4f}",
        f"{row.decode_kl:.4f}",
        f"{row.top1_agreement:.1%}",
        f"{row.perplexity:.2f} / {row.dense_perplexity:.2f}",
        recall_cell(row.recall, row.dense_recall, row.questions),
    ]
