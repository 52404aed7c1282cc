"""What "verified" covers, and what the budget holds for."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
from transformers import AutoConfig

from thresher.calibration import calibrate as calibrating
from thresher.calibration.corpus import build_corpus
from thresher.calibration.coverage import fingerprint, not_verified, setup_of
from thresher.calibration.engine import NO_EXTRAS
from thresher.integrations.tokenizer import HubTokenizer
from thresher.integrations.transformers_engine import TransformersEngine
from thresher.models.config import ModelConfig, load_config
from thresher.policy import checkpoint
from thresher.policy.provenance import Provenance, Setup, TextHashes
from thresher.policy.record import Goal, Record

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}


@pytest.fixture
def policy(calibration_file):
    return checkpoint.load(calibration_file)


def test_the_same_model_differs_in_nothing(policy, model_folder, tmp_path):
    tiny.make_model().save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    as_served = ModelConfig("it", AutoConfig.from_pretrained(tmp_path).to_dict(), tmp_path)
    assert not_verified(policy, setup_of(as_served, "bfloat16"), 2048) == []
    assert policy.record.provenance.setup.weights == fingerprint(model_folder) is not None


def test_each_difference_is_named(policy, model_folder, tmp_path):
    model = tiny.make_model()
    model.model.layers[1].self_attn.v_proj.weight.data *= 1.001
    model.save_pretrained(tmp_path)
    config = load_config(str(tmp_path))
    config = replace(config, document=config.document | {"rope_scaling": YARN | {"rope_theta": 5}})
    own, other = fingerprint(model_folder), fingerprint(tmp_path)
    assert not_verified(policy, setup_of(config, "fp8_e4m3", "fp8"), 8192, lora=True) == [
        f"it was verified with weights with the fingerprint {own}, not {other}",
        "it was verified with the RoPE scaling none, not yarn x2",
        "it was verified with the RoPE base 10000.0, not 5.0",
        "it was verified with the KV cache type auto, not fp8",
        "it was verified with the quantization none, not fp8",
        "it was verified without a LoRA adapter",
        "it was verified up to 2048 tokens, not 8192",
    ]
    assert not_verified(policy.retarget(Goal(0.5)), setup_of(config)) == []


def test_what_is_not_known_is_not_compared(policy, model_folder, tmp_path):
    snapshot = tmp_path / "snapshots/abc123"
    shutil.copytree(model_folder, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    setup = setup_of(load_config(str(snapshot)))
    assert (setup.weights, setup.revision) == (None, "abc123")
    assert not_verified(policy, setup) == []


def test_a_phase_that_was_never_compared_is_named(policy):
    rows = tuple(replace(row, decode_kl=0.0) for row in policy.record.quality)
    older = replace(policy, record=replace(policy.record, quality=rows, provenance=None))
    assert not_verified(older, Setup()) == ["its decode was verified on no positions"]


def test_provenance_is_stored_whole():
    own = Provenance(Setup("ab", rope_theta=1e4), "log.jsonl", TextHashes(64, (1, 2**32 - 1)))
    assert Provenance.from_json(json.loads(json.dumps(own.to_json()))) == own


@pytest.mark.parametrize("part", ["answers", "one kind"])
def test_the_budget_holds_for_what_suffers_most(part, model_folder, monkeypatch):
    config, kept = load_config(str(model_folder)), set()
    monkeypatch.setattr(calibrating, "REFERENCE_BYTES", 1 << 20)

    class Sensitive(TransformersEngine):
        def run(self, sample, policy=None, extras=NO_EXTRAS):
            (report,) = super().run(sample, policy, extras)
            if policy is None:
                kept.add(extras.kept_logits)
                return [report]
            replies = {position for reply in sample.windows[0].replies for position in reply}
            for row, position in enumerate(sample.positions):
                is_hit = position in replies if part == "answers" else sample.kind == "records"
                report["kl"][row] *= 8 if is_hit else 1
            return [report]

    engine = Sensitive(config)
    corpus = build_corpus(HubTokenizer(config.name), None, 1024, 16, 2).answered(engine)
    record = Record("tiny", config.attention, Goal(2e-3))
    (row,) = calibrating.calibrate(engine, corpus, record, rounds=2).record.quality
    worst, other = row.kinds["records"], row.kinds["python"]
    worst = row.answer_kl if part == "answers" else worst
    assert 3 * other < worst <= 2e-3
    assert row.prefill_sparsity > 0.1
    (kept,) = kept
    assert 1 << 19 < 8 * kept * sum(len(sample.positions) for sample in corpus.tuning) <= 1 << 20
