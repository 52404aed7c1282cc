import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import thresher
from thresher.integrations.transformers_engine import load_model
from thresher.models.config import load_config
from thresher.policy import checkpoint
from thresher.policy.modelopt import Fit, ScaleFactors
from thresher.policy.rule import Phase

SKIPS_NOTHING = ScaleFactors(dict.fromkeys(Phase, Fit(1e-30)))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def dense(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation="sdpa")


@pytest.fixture
def sparse(model_folder, calibration_file):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    return model, thresher.use_calibration(model, calibration_file)


def padded(prompts, side):
    width = max(map(len, prompts))
    ids, mask = torch.zeros(2, len(prompts), width, dtype=torch.long)
    for row, prompt in enumerate(prompts):
        span = slice(width - len(prompt), None) if side == "left" else slice(len(prompt))
        ids[row, span], mask[row, span] = torch.tensor(prompt), 1
    return {"input_ids": ids, "attention_mask": mask}


def generated(model, prompts, **options):
    result = model.generate(
        **padded(prompts, "left"),
        max_new_tokens=4,
        min_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits, 1)


def test_a_short_prompt_gives_exactly_the_dense_answer(dense, sparse):
    model, stats = sparse
    prompts = [tiny.tokens(300), tiny.tokens(37)]
    assert torch.equal(generated(model, prompts), generated(dense, prompts))
    assert torch.equal(generated(model, prompts[1:]), generated(dense, prompts[1:]))
    assert stats.tiles() == (0, 0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_equals_that_prompt_alone(sparse, side):
    model, stats = sparse
    prompts = [tiny.tokens(1500), tiny.tokens(40, 1), tiny.tokens(1111, 2)]
    batch = padded(prompts, side)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    logits = model(**batch, position_ids=positions).logits
    assert logits.isfinite().all()
    assert stats.sparsity > 0.3
    for row, mask, prompt in zip(logits, batch["attention_mask"], prompts, strict=True):
        alone = model(torch.tensor([prompt])).logits[0]
        torch.testing.assert_close(row[mask.bool()], alone, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_generation_skips_in_both_phases(sparse, cache):
    model, stats = sparse
    prompts = [tiny.tokens(1500), tiny.tokens(1111, 2)]
    together = generated(model, prompts, cache_implementation=cache)
    assert min(stats.sparsity_of(phase) for phase in Phase) > 0.3
    alone = torch.cat([generated(model, [prompt]) for prompt in prompts])
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"attn_logit_softcapping": 5.0, "sliding_window": 100}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 100}),
    ],
)
def test_with_nothing_skipped_it_is_the_models_own_attention(kind, settings):
    """Soft caps, sinks and windows included, and for a chunk that follows a cache."""
    model, ids = tiny.make_model(kind, **settings), torch.tensor([tiny.tokens(700)])
    model.set_attn_implementation("eager")
    expected = model(ids).logits
    model.config.sparse_attention_config = SKIPS_NOTHING.to_json()
    stats = thresher.use_calibration(model)
    first = model(ids[:, :100], use_cache=True)
    rest = model(ids[:, 100:], past_key_values=first.past_key_values).logits
    torch.testing.assert_close(torch.cat([first.logits, rest], 1), expected, rtol=1e-3, atol=1e-3)
    assert stats.tiles()[0] > 0


def test_a_checkpoint_carries_its_calibration(
    model_folder, calibration_file, sparse, dense, tmp_path
):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    checkpoint.store(folder / "config.json", checkpoint.load(calibration_file))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", attn_implementation="thresher")
    ids = torch.tensor([tiny.tokens(1500)])
    assert torch.equal(model(ids).logits, sparse[0](ids).logits)
    assert not torch.equal(model(ids).logits, dense(ids).logits)


def test_the_calibration_s_query_stride_is_served(model_folder, calibration_file):
    skipped = []
    for stride in (8, 16):
        model = AutoModelForCausalLM.from_pretrained(model_folder)
        policy = checkpoint.load(calibration_file)
        policy = replace(policy, rule=policy.rule.with_settings(stride))
        model.config.thresher_config = policy.to_json()
        stats = thresher.use_calibration(model)
        model(torch.tensor([tiny.tokens(1500)]))
        skipped.append(stats.tiles()[1])
    assert 0 < skipped[0] < skipped[1]  # half the queries vote for fewer tiles


@pytest.mark.parametrize("frozen", [False, True], ids=["weights", "inputs only"])
def test_gradients_in_eval_mode_are_the_dense_ones(dense, sparse, frozen):
    (model, stats), gradients = sparse, []
    for each in model, dense:
        embedded = each.model.embed_tokens(torch.tensor([tiny.tokens(2000)])).requires_grad_()
        with torch.enable_grad():
            each.requires_grad_(not frozen)(inputs_embeds=embedded).logits[0, -1].sum().backward()
        gradients.append(embedded.grad[0])
    assert gradients[0].any(1).sum() == 2000
    assert torch.equal(*gradients)
    assert stats.tiles() == (0, 0)


def test_a_frozen_model_skips_even_where_gradients_are_on(sparse):
    model, stats = sparse
    with torch.enable_grad():
        model.requires_grad_(False)(torch.tensor([tiny.tokens(2000)]))
    assert stats.sparsity > 0.3


def test_without_a_calibration_it_refuses(model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation="thresher")
    with pytest.raises(thresher.ThresherError, match="holds no calibration"):
        model(torch.tensor([[1, 2, 3]]))


@pytest.mark.parametrize(
    "imports",
    [
        "thresher, transformers.modeling_utils",
        "transformers.modeling_utils, thresher",
        "thresher.integrations.transformers, transformers.modeling_utils",
    ],
)
def test_importing_thresher_is_enough_in_any_order(imports):
    check = "assert 'thresher' in transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS"
    assert subprocess.run([sys.executable, "-c", f"import {imports}; {check}"]).returncode == 0


def test_a_model_that_we_load_takes_no_kernels_from_the_hub(model_folder):
    assert not load_model(load_config(str(model_folder))).use_kernels
