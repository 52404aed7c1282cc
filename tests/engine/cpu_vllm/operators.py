"""PyTorch stand-ins for the compiled operators of vLLM's CPU runners. Greedy sampling only."""

from functools import cache
from importlib.util import find_spec
from itertools import pairwise

import torch


def _requests(slots, starts):
    """(row, slot in the runner's state, rows of the batch)."""
    spans = (slice(*bounds) for bounds in pairwise(starts.tolist()))
    return zip(range(len(slots)), slots.tolist(), spans, strict=False)


def _cache_slots(pages, positions, page_size):
    return pages[positions // page_size].long() * page_size + positions % page_size


def slot_mapping_of_0_26(starts, positions, table, out, page_size):
    for row, _, span in _requests(torch.arange(len(starts) - 1), starts):
        out[span] = _cache_slots(table[row], positions[span], page_size)


class RunnerOf035:
    def gather_block_table_cpu(table, out, slots, *_):
        out[: len(slots)] = table[slots.long()]

    def compute_slot_mapping_cpu(table, out, slots, starts, positions, page_size, enabled, padding):
        out[:] = padding
        for _, slot, span in _requests(slots, starts) if enabled else ():
            out[span] = _cache_slots(table[slot], positions[span], page_size)

    def prepare_prefill_inputs_cpu(ids, _next, slots, starts, tokens, prompt_lens, computed):
        for _, slot, span in _requests(slots, starts):
            if computed[slot] < prompt_lens[slot]:
                ids[span] = tokens[slot, computed[slot] :][: span.stop - span.start]

    def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, seq_lens):
        seq_lens[:] = 0
        for row, slot, span in _requests(slots, starts):
            seq_lens[row] = computed[slot] + span.stop - span.start
            positions[span] = torch.arange(computed[slot], seq_lens[row])

    def combine_sampled_and_draft_tokens_cpu(
        ids, slots, sampled, starts, seq_lens, prompt_lens, *_
    ):
        for row, slot, span in _requests(slots, starts):
            if seq_lens[row] > prompt_lens[slot]:
                ids[span.stop - 1] = int(sampled[slot])
        return starts[1:][: len(slots)].long() - 1

    def post_update_cpu(
        slots, computed, last, _bins, sampled, counts, _no, starts, tokens, lengths
    ):
        for row, slot, span in _requests(slots, starts):
            if slot >= 0:
                computed[slot] += span.stop - span.start
            if slot >= 0 and counts[row]:
                tokens[slot, lengths[slot]] = last[slot] = sampled[row, 0]
                lengths[slot] += 1

    def gumbel_sample_cpu(logits, *_):
        return logits.argmax(-1)


@cache  # which also keeps the library, and so its operators, alive
def install():
    library = torch.library.Library("_C", "FRAGMENT")
    operators = {
        "init_cpu_memory_env(int[] nodes)": lambda nodes: None,
        "silu_and_mul(Tensor(a!) out, Tensor x)": None,  # looked up, never called
        "gelu_tanh_and_mul(Tensor(a!) out, Tensor x)": None,
        "compute_slot_mapping_kernel_impl(Tensor a, Tensor b, Tensor c, Tensor(a!) out, int n)": (
            slot_mapping_of_0_26
        ),
    }
    for schema, function in operators.items():
        name = library.define(f"{schema} -> ()")
        if function:
            library.impl(name, function, "CompositeExplicitAutograd")
    if find_spec("vllm._cpu_ops"):
        from vllm import _cpu_ops

        vars(_cpu_ops).update({n: f for n, f in vars(RunnerOf035).items() if n.endswith("_cpu")})
    return library
