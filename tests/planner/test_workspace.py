"""The planner's figure for Thresher's workspace, against what the vLLM backend allocates."""

from pathlib import Path

import pytest
import torch
from planner.examples import LLAMA_8B, dense

from thresher import ThresherError
from thresher.attention.workspace import Workspace
from thresher.policy.routing import Routing
from thresher.policy.rule import BLASST, SCREENED
from thresher.policy.workspace import Sizes, engine_capacity

SCALE_FACTORS = {"config_groups": {"a": {"algorithm": "skip_softmax", "threshold_scale_factor": 9}}}
CALIBRATION = Path(__file__).parents[1] / "policy/version-1.json"


def allocated(rule, shape, requests, tokens, length, hopper=True, drafts=0):
    capacity = engine_capacity(shape, requests, tokens, length)
    routing = Routing.for_engine(rule, capacity.group, drafts)
    space = Workspace(Sizes(capacity, rule, routing, 132, hopper), torch.device("meta"))
    return sum(value.nbytes for value in vars(space).values() if isinstance(value, torch.Tensor))


def test_a_rule_reserves_only_its_own_scratch():
    usual, extreme = (1024, 8192, 128 << 10, True, 0), (1024, 8192, 1 << 20, True, 3)
    assert allocated(SCREENED, (32, 8, 128), *usual) < 60 << 20
    assert allocated(BLASST, (32, 8, 128), *usual) > 180 << 20
    assert allocated(SCREENED, (32, 8, 128), *extreme) < 340 << 20


@pytest.mark.parametrize(
    ("gpu", "heads", "kv_heads", "head_dim", "length", "tokens", "requests"),
    [
        ("H100", 32, 8, 128, 131072, 8192, 1024),
        ("H200", 64, 4, 64, 1 << 20, 16384, 20),
        ("H100", 8, 1, 256, 4001, 300, 3),
        ("L4", 28, 4, 128, 32768, 2048, 130),
    ],
)
def test_the_workspace_is_what_the_backend_reserves(
    planned, gpu, heads, kv_heads, head_dim, length, tokens, requests
):
    shape = heads, kv_heads, head_dim
    reserved = allocated(BLASST, shape, requests, tokens, length, gpu.startswith("H"))
    config = dense(2, 1024, heads, kv_heads, 1024, head_dim=head_dim)
    flags = {"max_model_len": length, "max_num_batched_tokens": tokens, "max_num_seqs": requests}
    stock = planned(config, gpu=gpu, **flags)
    ours = planned(config | {"sparse_attention_config": SCALE_FACTORS}, gpu=gpu, **flags)
    assert (stock.workspace_bytes, ours.workspace_bytes) == (0, reserved)
    assert stock.kv_cache_bytes - ours.kv_cache_bytes == reserved


@pytest.mark.parametrize(("hidden", "more"), [(1024, True), (1152, False)])
def test_a_narrow_model_s_graphs_for_whole_chunks_are_counted(planned, hidden, more):
    config = dense(2, hidden, 8, 2, 4096, head_dim=64)
    stock, ours = planned(config), planned(config | {"sparse_attention_config": SCALE_FACTORS})
    assert (ours.graphs_bytes > stock.graphs_bytes + (300 << 20)) == more
    assert more or ours.graphs_bytes == stock.graphs_bytes


def test_a_calibration_must_be_the_models_and_makes_the_command_ours(planned):
    result = planned(dense(2, 128, 2, 1, 256), calibration=CALIBRATION)
    assert result.workspace_bytes > 0
    assert result.command.startswith("thresher serve ") and "--calibration" in result.command
    with pytest.raises(ThresherError, match="2 layers"):
        planned(LLAMA_8B, calibration=CALIBRATION)


def test_the_int4_screen_s_copy_is_counted_in_each_page(planned):
    """The same bytes give a real vLLM its cache size in tests/engine/test_engine.py."""
    model = dense(2, 128, 2, 1, 256)
    exact, int4 = (
        planned(model, calibration=CALIBRATION, decode_screen=s) for s in ("exact", "int4")
    )
    assert int4.kv_bytes_per_token - exact.kv_bytes_per_token == 2 * (64 // 2 + 4)
    assert int4.gpu_blocks == pytest.approx(exact.gpu_blocks * 256 / 292, rel=1e-4)
    assert "--decode-screen int4" in int4.command
    fp8 = (
        planned(model, calibration=CALIBRATION, decode_screen=s, kv_cache_dtype="fp8").gpu_blocks
        for s in ("exact", "int4")
    )
    assert len(set(fp8)) == 1
    with pytest.raises(ThresherError, match="holds no calibration"):
        planned(model, decode_screen="int4")


def test_no_copy_is_counted_where_the_server_keeps_none(planned):
    def token_bytes(**flags):
        model = dense(2, 128, 2, 1, 256)
        flags = {"calibration": CALIBRATION, "decode_screen": "int4", "max_model_len": 4096} | flags
        result = planned(model, **flags)
        assert result.fits
        return result.kv_bytes_per_token

    bare = token_bytes(decode_screen="exact")
    assert token_bytes() == token_bytes(kv_cache_memory_bytes=4800 * bare) > bare
    assert token_bytes(kv_cache_memory_bytes=4200 * bare) == bare
    assert token_bytes(max_model_len=256) == token_bytes(gpu="B200") == bare
