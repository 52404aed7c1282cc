"""Thresher's default rule, selection included, on the planted data of `thresher bench`."""

from collections.abc import Iterator
from contextlib import contextmanager

from thresher.bench.cases import planted
from thresher.bench.planted import as_served
from thresher.collect.operators.workload import DEVICE, Workload
from thresher.collect.tables import Case
from thresher.policy.rule import SAMPLED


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
    run, _ = as_served(problem, SAMPLED, skips=key["sparsity"] > 0)
    yield Workload([run], f"thresher.{SAMPLED.name}")
