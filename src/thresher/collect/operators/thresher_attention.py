"""Thresher's skip-softmax attention, selection included, on the data of `thresher bench`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from thresher.attention.functional import paged_attention
from thresher.bench.cases import planted
from thresher.collect.operators.workload import DEVICE, Workload
from thresher.collect.tables import Case


@contextmanager
def prepare(case: Case) -> Iterator[Workload]:
    key = case.key
    problem = planted(
        [(key["isl"], key["isl"] + key["step"])] * key["batch_size"],
        sparsity=key["sparsity"],
        num_q_heads=key["num_heads"],
        num_kv_heads=key["num_key_value_heads"],
        head_dim=key["head_dim"],
        device=DEVICE,
    )
    threshold, out = 1e-3 if key["sparsity"] else None, torch.empty_like(problem.q)
    call = partial(paged_attention, *problem.tensors, threshold=threshold, out=out)
    yield Workload([call], "thresher.paged_attention")
