import math

import pytest
import torch
from dsa_cases import RAGGED, expected_indices, make_case, sorted_topk
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

import thresher
from thresher.dsa import caches, reference
from thresher.paging.tokens import Tokens

SCORES = st.floats(width=32) | st.sampled_from([0.0, -0.0, 1.0, math.nan, -math.inf, math.inf])


@given(st.lists(SCORES, max_size=40), st.integers(-2, 45), st.integers(0, 45))
def test_topk_is_exact_for_any_input(scores, length, k):
    logits, lengths = torch.tensor([scores]), torch.tensor([length], dtype=torch.int32)
    indices = thresher.dsa.topk(logits, lengths, k)
    assert indices.dtype == torch.int32
    assert indices.tolist() == [sorted_topk(scores[: max(length, 0)], k)]


@pytest.mark.parametrize("nan_share", [0, 0.9])
def test_topk_drops_no_winner_among_close_values_and_takes_no_nan(nan_share):
    torch.manual_seed(0)
    logits = (1 + 0.245 * torch.rand(33, 16385)).masked_fill(
        torch.rand(33, 16385) < nan_share, math.nan
    )
    indices = thresher.dsa.topk(logits, torch.full((33,), 16385, dtype=torch.int32), 2048)
    assert indices.tolist() == [sorted_topk(row, 2048) for row in logits.tolist()]


@pytest.mark.parametrize(
    ("logits", "lengths", "k", "message"),
    [
        (torch.zeros(2, 3).half(), torch.zeros(2).int(), 1, "float32"),
        (torch.zeros(2, 3), torch.zeros(3).int(), 1, r"int32 \[2\]"),
        (torch.zeros(2, 3), torch.zeros(2).int(), -1, "negative"),
    ],
)
def test_bad_arguments_are_named(logits, lengths, k, message):
    with pytest.raises(thresher.ThresherError, match=message):
        thresher.dsa.topk(logits, lengths, k)


@pytest.mark.parametrize(("lengths", "padding"), RAGGED.values(), ids=RAGGED)
def test_each_token_gets_what_it_would_alone(lengths, padding):
    case = make_case(lengths, padding)
    assert case.select(32).tolist() == expected_indices(case, lengths, 32)


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300)), min_size=1, max_size=5),
    st.integers(0, 3),
    st.sampled_from([1, 40, 400]),
    st.sampled_from([1 << 17, 1 << 28]),
    st.sampled_from([5, 11]),
)
def test_any_ragged_batch_budget_and_table_width(lengths, padding, k, scratch_bytes, width):
    case = make_case(lengths, padding, width=width)
    assert case.select(k, scratch_bytes=scratch_bytes).tolist() == expected_indices(
        case, lengths, k
    )


def test_scratch_stays_within_its_budget():
    case, budget = make_case([(200, 9000)]), 4 << 20  # all logits by head would take 55 MiB
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        case.select(64, scratch_bytes=budget)
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    peak = torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max()
    assert budget / 8 < peak <= budget


def test_a_page_past_two_gibibytes():
    case, pitch, page = make_case([(1, 60)]), 1_002_240, 2143
    storage = torch.empty((page + 1) * pitch, dtype=torch.uint8)  # only one page is ever touched
    cache = storage.as_strided((page + 1, 64, 132), (pitch, 132, 1))
    caches.write_index_keys(cache, torch.arange(60, dtype=torch.int32) + page * 64, case.keys[0])
    case.index_cache, case.page_table = cache, case.page_table.new_tensor([[page]])
    assert case.select(8).tolist() == expected_indices(case, [(1, 60)], 8)


def test_interleaved_rotation_is_the_same_rotation_of_other_pairs():
    vectors, angles = torch.randn(5, 128), torch.randn(5, 32)
    pairs = torch.view_as_complex(vectors[:, :64].reshape(5, 32, 2).contiguous())
    expected = torch.view_as_real(pairs * torch.polar(torch.ones(5, 32), angles)).flatten(1)
    turned = reference.rotate(vectors, angles.cos(), angles.sin(), interleaved=True)
    torch.testing.assert_close(turned, torch.cat([expected, vectors[:, 64:]], 1))


@torch.no_grad()
def test_selection_overlaps_transformers_deepseek_v32():
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 512, "q_lora_rank": 256, "intermediate_size": 256, "vocab_size": 1024}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model("deepseek_v32", index_topk=512, first_k_dense_replace=1, **sizes)
    model, length, seen = AutoModelForCausalLM.from_config(config, dtype=torch.float32), 704, {}
    indexer = model.model.layers[0].self_attn.indexer
    for name in ("wq_b", "k_norm", "weights_proj", ""):
        indexer.get_submodule(name).register_forward_hook(
            lambda _module, _inputs, out, name=name: seen.update({name: out[0]})
        )
    model(torch.randint(1024, (1, length)), use_cache=False)

    positions = torch.arange(length)
    cos, sin = (x[0, :, :32] for x in model.model.rotary_emb(seen["k_norm"], positions[None]))

    def overlap(interleaved):
        q = seen["wq_b"].view(length, 64, 128)
        q = reference.rotate(q, cos[:, None], sin[:, None], interleaved=interleaved)
        cache = torch.zeros(11, 64, 132, dtype=torch.uint8)
        caches.write_index_keys(
            cache, positions, reference.rotate(seen["k_norm"], cos, sin, interleaved=interleaved)
        )
        queries, tokens = (
            caches.quantise_queries(q, seen["weights_proj"]),
            Tokens(0 * positions, positions + 1),
        )
        ours = reference.select(*queries, cache, torch.arange(11)[None], tokens, 512)[1]
        rows = zip(ours[512:].tolist(), seen[""][512:].tolist(), strict=True)
        return sum(len(set(a) & set(b)) for a, b in rows) / (512 * (length - 512))

    assert overlap(interleaved=False) >= 0.99 > overlap(interleaved=True)
