"""The start-up summary: which layers and steps are sped up, which are not, and why."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from thresher.attention.api import SparseAttention
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.serving.layer import layer_index
from thresher.policy.lead import Lead, Shortest
from thresher.policy.routing import LONGEST, NEVER
from thresher.policy.rule import Phase

if TYPE_CHECKING:
    from thresher.integrations.vllm.serving.worker import Worker


def _why_dense(worker: "Worker", name: str, module: Any) -> str | None:
    if layer := worker.layers.get(name):
        attention = worker.attentions.get(layer.kind)
        skips = attention and layer.skipping.skips_in(attention.routing.phases())
        return layer.obstacle or (None if skips else "skipping does not pay or is off")
    if hasattr(module, "attn_backend") and hasattr(module, "impl"):
        return f"the {module.attn_backend.get_name()} backend"
    return type(module).__name__


def _won(table: Shortest) -> str:
    """The smallest size that is faster at all, and the first that is so from the least length."""
    won = [(size, length) for size, length in table if length != NEVER]
    ends = dict([won[0], min(won, key=lambda pair: pair[1])] if won else [])
    return ", ".join(f"{size} from {length} tokens on" for size, length in ends.items()) or "none"


def _steps(attention: SparseAttention, lead: Lead | None, drafts: int) -> Iterator[str]:
    routing = attention.routing
    yield f"Backend {attention.backend}."
    yield f"The workspace takes {attention.workspace_bytes / 2**20:.0f} MiB."
    for phase in Phase:
        skips, rows = f"skips from {routing.min_length(phase)} tokens on", routing.min_prefill_rows
        if phase not in routing.phases():
            skips = "is dense"
        elif phase is Phase.PREFILL and rows:
            skips += f", in chunks of at least {rows}"
        elif phase is Phase.DECODE and routing.phase(1 + drafts, LONGEST) is not phase:
            skips += ", but is dense in steps with drafts"
        yield f"{phase.capitalize()} {skips}."
        if lead and phase in routing.phases():
            what = "chunks of" if phase is Phase.PREFILL else "batches of"
            yield f"  It takes only what it wins a race on: {what} {_won(getattr(lead, phase))}."
            if phase is Phase.PREFILL and lead.prefill_again:
                yield f"  As a step's only request: {what} {_won(lead.prefill_again)}."


def summary(worker: "Worker") -> str:
    groups: dict[str | None, list[str]] = defaultdict(list)
    modules = worker.config.compilation_config.static_forward_context
    for name, module in modules.items():
        if compat.has_cache(module):
            groups[_why_dense(worker, name, module)].append(name)
    skipping = groups.pop(None, [])
    lines = [f"Thresher: {worker.policy}.", f"{len(skipping)} layers skip tiles."]
    if dense := sorted({modules[name].attn_backend.get_name() for name in skipping}):
        lines.append(f"What they do not take runs on vLLM's {' and '.join(dense)}.")
    for kind, attention in worker.attentions.items():
        lines += _steps(attention, worker.leads[kind], compat.draft_tokens(worker.config))
        if (pace := worker.paces.get(kind)) and pace.graphed < pace.full:
            lines.append(
                f"Steps of over {pace.graphed} tokens are dense if they would wait for the host, "
                f"which takes {pace.between_ms:.2f} ms between layers and {pace.costs.host:.2f} "
                "to launch our kernels."
            )
    for reason, names in groups.items():
        labels = (name if (index := layer_index(name)) is None else str(index) for name in names)
        lines.append(f"On vLLM's own kernel ({reason}): layers {', '.join(labels)}.")
    return "\n  ".join(lines)
