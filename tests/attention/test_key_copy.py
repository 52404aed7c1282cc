"""The key copy on a CPU: its bytes, decode from it, and its calibration."""

import json
from dataclasses import replace

import oracles
import pytest
import torch
from attention_cases import INT4, Layer
from hypothesis import given
from hypothesis import strategies as st

from thresher.attention.api import with_key_copy
from thresher.attention.stats import TileStats
from thresher.bench.cases import planted
from thresher.cli.main import main
from thresher.paging import key_copy
from thresher.paging.rotation import rotate
from thresher.policy import checkpoint
from thresher.policy.rule import DecodeScreen


@given(st.sampled_from([64, 128, 256]), st.sampled_from([16, 48, 21]), st.integers(-20, 20))
def test_a_key_comes_back_within_half_a_step(head_dim, page_size, exponent):
    torch.manual_seed(0)
    k = (torch.randn(3, page_size, 2, head_dim) * 2.0**exponent + 1).bfloat16()
    slots, target = torch.randperm(3 * page_size), key_copy.empty(k, 4)
    key_copy.write(target, page_size, slots, keys := k.flatten(0, 1))
    back = key_copy.read(target, head_dim, slots // page_size, slots % page_size).transpose(0, 1)
    step = (keys.float().amax(-1) - keys.float().amin(-1)) / 15
    assert ((back - keys).abs().amax(-1) <= 0.51 * step).all()


@given(st.sampled_from([16, 64, 80, 128, 256]), st.integers(-20, 20), st.sampled_from([1, 50]))
def test_two_bits_keep_a_key_s_length_and_most_of_its_direction(head_dim, exponent, outlier):
    torch.manual_seed(0)
    k = torch.randn(3, 21, 2, head_dim) * 2.0**exponent
    k[..., 5] *= outlier
    k[0, 0] = 0
    slots, target = torch.randperm(63), key_copy.empty(k, 2)
    key_copy.write(target, 21, slots, keys := k.flatten(0, 1))
    back = key_copy.read(target, head_dim, slots // 21, slots % 21).transpose(0, 1)
    squares = keys.square().sum(-1)
    torch.testing.assert_close((back * keys).sum(-1), squares, rtol=0.02, atol=0)
    # A Gaussian's is 0.135. One dimension alone turns into values on the levels' border: 0.25.
    assert (back - keys).square().sum() < (0.15 if outlier == 1 else 0.25) * squares.sum()


def test_the_rotation_is_a_hadamard_matrix_with_flipped_rows():
    matrix = rotate(torch.eye(128))
    sylvester = torch.tensor(
        [[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)]
    )
    assert torch.equal(matrix, matrix[:, :1] * sylvester)
    assert matrix.sum(0).abs().max() < 64  # so a constant key is spread too


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_key_copy_fills_a_page_s_padding_and_nothing_else(heads_first):
    memory = torch.zeros(3, 2 * 32 * (128 + 18), dtype=torch.bfloat16)
    pages = memory[1:, : 2 * 32 * 128]
    cache = pages.view(2, 2, 32, 128) if heads_first else pages.view(2, 32, 2, 128).transpose(1, 2)
    key_copy.in_padding(cache, 4).fill_(1)
    assert memory[1:, 2 * 32 * 128 :].all()
    assert not pages.any()
    assert not memory[0].any()


def test_decode_votes_by_the_key_copy_and_attends_to_the_keys():
    problem = planted([(1, 3000)], sparsity=0.8, num_q_heads=4, num_kv_heads=2, dtype=torch.float32)
    kv = with_key_copy(problem.kv, 4)

    def sparsity(kv):
        out, stats = torch.empty_like(problem.q), TileStats()
        Layer(replace(problem, kv=kv), "cpu", INT4, 1e-3).attend(out, stats)
        assert oracles.row_error(out, oracles.dense(problem)) < 1e-4
        return stats.sparsity

    assert sparsity(kv) == sparsity(problem.kv) > 0.65
    assert sparsity(replace(kv, key_copy=torch.zeros_like(kv.key_copy))) == 0


def test_a_calibration_keeps_its_screen(model_folder, calibration_file, tmp_path, capsys):
    flags = f"--max-model-len 2048 --texts 2 --decode-tokens 32 --out {tmp_path / 'c.json'}"
    command = ["calibrate", str(model_folder), "--engine", "transformers", *flags.split()]
    assert main([*command, "--decode-screen", "INT4", "--rule", "blasst"]) == 1
    assert "needs the screened or sampled rule" in capsys.readouterr().err
    assert main([*command, "--decode-screen", "int4"]) == 0
    own, exact = checkpoint.load(tmp_path / "c.json"), checkpoint.load(calibration_file)
    assert (own.rule.decode_screen, exact.rule.decode_screen) == (
        DecodeScreen.INT4,
        DecodeScreen.EXACT,
    )
    assert "decode_screen" not in json.loads(calibration_file.read_text())["rule"]
    row, exact_row = own.record.quality[-1], exact.record.quality[-1]
    assert row.kl <= 0.01
    assert row.decode_sparsity != exact_row.decode_sparsity
    assert row.decode_sparsity == pytest.approx(exact_row.decode_sparsity, abs=0.1)
    assert not own.with_screen(DecodeScreen.EXACT).record.quality
