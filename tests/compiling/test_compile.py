"""Compiles the kernels for GPUs that need not be here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
from triton.tools.disasm import get_sass

from thresher.attention.backends.key_copy import launch as key_copy_launch
from thresher.attention.backends.sm90 import builds
from thresher.dsa.backends.sm90 import launch as dsa_launch
from thresher.gpu import runtime

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}


def check_build(build, capability, *structs):
    """Compiling also checks the offsets of the kernel's arguments, and of `structs`."""
    cubin, log = runtime.compile_cubin(build, capability, *structs)
    assert build.shared_bytes <= SHARED_BYTES[capability]
    assert "Performance Loss" not in log
    assert "setmaxnreg" not in log
    if build.starts_early and capability == 90:  # the compiler may move a read-only load
        before, wait, _ = get_sass(cubin).partition("ACQBULK")
        assert wait
        assert not re.search(r"\b(LDG?|STG?|ATOMG?|REDG?|UBLKCP|UTMALDG)\b", before)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("dtype", "softcap"), [(torch.bfloat16, False), (torch.float16, True)])
def test_hopper_kernels_fit_and_keep_their_products_asynchronous(head_dim, dtype, softcap):
    screened = builds.Variant(head_dim, dtype, softcap, 8 if softcap else 16, 64, 4)
    screened = screened._replace(max_rows=4) if softcap else screened._replace(page_size=16)
    sampled = screened._replace(
        query_stride=2 * screened.query_stride, entry_keys=1, copy_bits=2 + 2 * softcap
    )
    for build in builds.attend, builds.screen, builds.decode, builds.listed:
        check_build(build(screened), 90, "WorkItem", "Totals", "Cuts")
    for build in (
        builds.attend,
        builds.merge_parts,
        builds.cluster,
        builds.sampled_screen,
        builds.sampled_list,
        builds.wide_sampled_list,
        builds.sampled_decode,
    ):
        check_build(build(sampled), 90)
    for build in builds.attend, builds.sampled_screen, builds.sampled_decode:
        check_build(build(sampled._replace(fp8=True, teams_per_head=3)), 90)


@pytest.mark.parametrize("misread", ["i64 copy_stride;", "int num_heads, page_size;"])
def test_arguments_that_python_would_misplace_do_not_compile(monkeypatch, misread):
    build = key_copy_launch.store_build(64, True, 4)
    source = build.source.replace("i64 copy_stride,", "i64 copy_stride;\n i64")
    hidden = source.replace(misread, f"/* unseen */ {misread}")
    assert hidden != source
    monkeypatch.setattr(runtime.Build, "source", hidden)
    with pytest.raises(Exception, match="static assertion failed"):
        runtime.compile_cubin(build, 90)


@pytest.mark.parametrize(("capability", "head_dim"), [(80, 64), (90, 128), (120, 256)])
def test_key_copy_kernels_compile(capability, head_dim):
    for bits in 2, 4:
        check_build(key_copy_launch.store_build(head_dim, capability == 90, bits), capability)
    if capability > 80:
        check_build(key_copy_launch.store_build(head_dim, capability == 90, 2, True), capability)
    check_build(key_copy_launch.vote_build(head_dim, capability == 90, True, 2), capability)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_dsa_cuda_kernels_fit(capability):
    check_build(dsa_launch.topk_build(False), capability)
    if capability == 90:
        check_build(dsa_launch.topk_build(True), 90)
        for heads in dsa_launch.INDEXER_HEADS:
            check_build(dsa_launch.indexer_build(heads), 90)
        for heads, fp8 in (8, True), (16, False), (32, True), (64, False), (64, True):
            check_build(dsa_launch.mla_build(heads, fp8, 64), 90)


def printed_by(script, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # which each launch must overrule
    command = sys.executable, Path(__file__).with_name(script), *arguments
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_no_step_of_a_server_compiles_a_kernel_after_its_prewarm():
    assert printed_by("after_prewarm.py") == []


@pytest.mark.parametrize(
    ("capability", "family", "count"),
    [
        (80, "skip 128", 10),
        (90, "skip 64", 13),
        (120, "skip 128", 10),
        (120, "skip 256", 10),
        *((capability, "dsa", 9) for capability in SHARED_BYTES),
    ],
)
def test_triton_kernels_fit_shared_memory(capability, family, count):
    lines = printed_by("compile_for.py", str(capability), *family.split())
    kernels = [json.loads(line) for line in lines]
    assert len({kernel["name"] for kernel in kernels}) == count
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
