"""Prints what aiconfigurator reads from a collection: each table's latencies, and some queries."""

import json
import sys

from aiconfigurator_core.sdk import common, operations, perf_database
from aiconfigurator_core.sdk.engine import _evaluate_single_op
from aiconfigurator_core.sdk.engine_table_view import fetch_table_view


def leaves(view, path=()):
    """(the numbers among the keys that lead to a row, its latency)."""
    if "latency" in view:
        return [(sorted(key for key in path if isinstance(key, int)), view["latency"])]
    return [leaf for key, part in view.items() for leaf in leaves(part, (*path, key))]


root, system, *tables = sys.argv[1:]
database = perf_database.get_database(
    system, "vllm", "0.26.0", systems_paths=root, strict_provenance=True
)
seen = {}
for table in tables:
    words = table.split("_")
    if table.endswith("_module"):
        words[:2] = words[1::-1]
    seen[table] = leaves(fetch_table_view(database, f"_{'_'.join(words)}_data"))
gemm = operations.GEMM("gemm", 1, 6144, 4096, common.GEMMQuantMode.bfloat16)
dsa = operations.GenerationDSAModule(
    "dsa",
    1,
    128,
    common.KVCacheQuantMode.fp8,
    common.GEMMQuantMode.bfloat16,
    architecture="DeepseekV32ForCausalLM",
)
seen["queries"] = [
    float(_evaluate_single_op(database, gemm, is_context=True, batch_size=1, s=128, x=128)),
    float(_evaluate_single_op(database, dsa, is_context=False, batch_size=16, s=4097)),
]
print(json.dumps(seen))
