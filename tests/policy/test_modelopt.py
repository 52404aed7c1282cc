import math

import pytest
import torch

from thresher import ThresherError
from thresher.attention.thresholds import Calibrated
from thresher.policy import checkpoint, modelopt
from thresher.policy.modelopt import Fit, ScaleFactors
from thresher.policy.record import Goal
from thresher.policy.rule import Phase

FITS = {"prefill": {"a": 8.0, "b": 8.0}, "decode": {"a": 0.1, "b": 10.0}}
FITTED = {"formula": "a * exp(b * target_sparsity)", **FITS}
AT_HALF = 8 * math.exp(4), 0.1 * math.exp(5)


def block(**group):
    return {"config_groups": {"group_0": {"algorithm": "skip_softmax", **group}}}


def parse(document):
    return checkpoint.parse({"sparse_attention_config": document}, "config.json")


@pytest.mark.parametrize(
    ("document", "scales"),
    [
        (block(threshold_scale_factor=FITTED), AT_HALF),
        (
            block(threshold_scale_factor=FITTED, target_sparsity={"prefill": 0.25, "decode": 0}),
            (8 * math.exp(2), 0.1),
        ),
        (
            {
                "config_groups": {"g": {"sparse_algo": "softmax_skip", "targets": ["Attention"]}},
                "threshold_scale_factor": FITTED,
                "target_sparse_ratio": 0.25,
            },
            (8 * math.exp(2), 0.1 * math.exp(2.5)),
        ),
        (block(threshold_scale_factor=500), (500, 500)),
        ({"algorithm": "skip_softmax", "threshold_scale_factor": {"prefill": 587}}, (587, 0)),
        (block(threshold_scale_factor={"coefficients": {"log_a": 0, "b": 2}}), (math.e, math.e)),
        (block(threshold_scale_factor={**FITTED, "decode": {"a": -1, "b": 1}}), (AT_HALF[0], 0)),
    ],
    ids=["current", "targets", "legacy", "numeric", "flat", "log_a", "negative"],
)
def test_every_form_gives_its_scale_factors(document, scales):
    policy = parse(document)
    assert [policy.scale(phase) for phase in Phase] == pytest.approx(scales)
    again = parse(policy.to_json())
    assert [again.scale(phase) for phase in Phase] == pytest.approx(scales)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (block(threshold_scale_factor={**FITS, "formula": "print(1)"}), "formula"),
        (block(threshold_scale_factor={"prefill": {"a": math.nan, "b": 1}}), "finite"),
        (block(threshold_scale_factor={"prefill": {"a": 1}}), "'b' is missing"),
        (block(threshold_scale_factor="500"), "must be a number"),
        (block(threshold_scale_factor=FITTED, target_sparsity=50), "from 0 to 1"),
        (block(threshold_scale_factor=5, ignore="layers.1"), "list of module names"),
        (block(), "no threshold_scale_factor"),
        ({"config_groups": {"g": {"algorithm": "sparse_softmax"}}}, "N:M"),
        ({"config_groups": []}, "damaged"),
    ],
)
def test_what_cannot_be_served_is_named(document, message):
    with pytest.raises(ThresherError, match=message):
        parse(document)


def test_tensorrt_llms_block_needs_no_algorithm():
    fits = {"prefill": {"a": 20.0, "b": 4.0}, "decode": {"a": 0.5, "b": 6.0}}
    policy = parse({"threshold_scale_factor": FITTED | fits})
    assert [policy.scale(phase) for phase in Phase] == pytest.approx([147.781, 10.043], abs=5e-4)
    merged = modelopt.merge({"threshold_scale_factor": 5}, policy)
    assert list(merged["config_groups"]) == ["group_0"]
    assert parse(merged).fits == policy.fits


def test_a_threshold_of_one_or_more_is_dense():
    policy = parse(block(threshold_scale_factor=1000))
    thresholds = Calibrated(policy, range(4, 6), 8192, torch.device("cpu"))(0).prefill
    assert policy.min_length(Phase.PREFILL) == 1001
    assert thresholds.at(0, 1000).tolist() == [0, 0]
    assert thresholds.at(0, 4000).tolist() == [0.25, 0.25]
    assert parse(block(threshold=1.5)).min_length(Phase.PREFILL) is None


@pytest.mark.parametrize("entry", ["model.layers.1", "model.layers.1.self_attn", "*.layers.1.*"])
def test_ignoring_layer_1_leaves_layer_10(entry):
    policy = parse(block(threshold_scale_factor=5, ignore=[entry]))
    names = {layer: f"model.layers.{layer}.self_attn.attn" for layer in (1, 10, 11, 21)}
    assert [n for n, name in names.items() if policy.table(Phase.DECODE, n, name, 999) is None] == [
        1
    ]


def test_another_target_moves_along_the_fit():
    policy = parse(block(threshold_scale_factor=FITTED))
    assert policy.retarget(Goal(None, 0.75)).scale(Phase.PREFILL) == pytest.approx(8 * math.exp(6))
    assert parse(policy.retarget(Goal(None, 0.0)).to_json()).min_length(Phase.PREFILL) is None
    with pytest.raises(ThresherError, match="no curve of KL"):
        policy.retarget(Goal(0.01))


def test_recalibration_keeps_other_groups_and_unknown_keys():
    old = block(threshold_scale_factor=5, ignore=["a"], targets=["LlamaAttention"], validation={})
    old["config_groups"]["video"] = {"algorithm": "vsa"}
    merged = modelopt.merge(old | {"note": 1}, ScaleFactors({Phase.PREFILL: Fit(2, 3)}))
    assert (merged["note"], merged["config_groups"]["video"]) == (1, {"algorithm": "vsa"})
    group = merged["config_groups"]["group_0"]
    assert (group["ignore"], group["targets"]) == (["a"], ["LlamaAttention"])
    assert "validation" not in group
    assert parse(merged).fits == {Phase.PREFILL: Fit(2, 3)}


def test_an_architectures_block_is_neither_read_nor_replaced():
    own = {"sparse_topk_blocks": 16}
    assert parse(own) is None
    with pytest.raises(ThresherError, match="belongs to its architecture"):
        modelopt.merge(own, ScaleFactors({}))
