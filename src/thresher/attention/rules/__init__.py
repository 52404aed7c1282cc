"""The rules in plain PyTorch, a file each. `policy.rule.RULES` registers them by name."""

from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from thresher.attention.runs import Run
from thresher.attention.softmax import Softmax
from thresher.policy.rule import Rule


class Reference(Protocol):
    """What a rule's file defines. Every kernel of the rule is tested against it."""

    def screen(self, q: Tensor, run: Run, softmax: Softmax) -> Tensor:
        """Scores, `[items, num_q_heads, entries]`, that depend on no threshold.

        An entry that is always kept scores inf, and one past its item's end -1.
        """

    def select(self, scores: Tensor, thresholds: Tensor, run: Run) -> Tensor:
        """How many times each entry counts, as `scores`: 0 or false if it is not listed.

        `thresholds` are `[items, num_q_heads, 1]`. The heads of a team must get the same.
        """


def reference(rule: Rule) -> Reference:
    return cast(Reference, import_module(f"{__name__}.{rule.name}"))
