"""Thresher's own DSA kernels, from queries to output, on the data of `thresher bench dsa`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from thresher.bench.dsa_cases import IndexerCase, MlaCase
from thresher.collect.operators.workload import DEVICE, Workload
from thresher.collect.shapes import FP8
from thresher.collect.tables import Case
from thresher.dsa.synthetic import Source


@contextmanager
def prepare(case: Case) -> Iterator[Workload]:
    key = case.key
    source = Source(key["batch_size"], key["isl"], key["isl"] + key["step"], DEVICE)
    indexer = IndexerCase.of(source, key["index_n_heads"], key["index_topk"])
    attention = MlaCase.of(
        source, key["num_heads"], key["kv_cache_dtype"] == FP8, key["index_topk"]
    )
    attention = replace(attention, positions=indexer.indices)

    def call() -> Tensor:
        indexer.run()
        return attention.run()

    yield Workload([call], "thresher.dsa")
