import re
from itertools import pairwise
from pathlib import Path

import pytest
from packaging.version import Version

from thresher.collect import operators
from thresher.collect.registry import ROUTES, Unsupported, route
from thresher.collect.tables import TABLES

FILES = {path.stem for path in Path(operators.__file__).parent.glob("*.py")}


@pytest.mark.parametrize("operator", ROUTES)
def test_routes_are_newest_first_apart_and_reachable(operator):
    routes = ROUTES[operator]
    for newer, older in pairwise(routes):
        assert older.before and Version(older.before) <= Version(newer.since)
    assert [route(operator, each.since) for each in routes] == list(routes)


@pytest.mark.parametrize("operator", ROUTES)
def test_a_module_has_a_suffix_exactly_when_its_operator_has_several(operator):
    count = len(ROUTES[operator])
    expected = [f"{operator}_v{n}" for n in range(count, 0, -1)] if count > 1 else [operator]
    assert [each.module for each in ROUTES[operator]] == expected
    assert {name for name in FILES if re.fullmatch(rf"{operator}(_v\d+)?", name)} == set(expected)


def test_every_table_has_routes_and_every_versioned_module_is_routed():
    assert {table.operator for table in TABLES.values()} == set(ROUTES)
    routed = {each.module for routes in ROUTES.values() for each in routes}
    assert {name for name in FILES if re.search(r"_v\d+$", name)} <= routed


@pytest.mark.parametrize(
    ("version", "module"),
    [
        *((v, "attention_v1") for v in ("0.26.0", "0.26.0rc1", "0.26.1+cu130", "v0.28.0.post1")),
        *((v, "attention_v2") for v in ("0.35.0", "0.35.0rc2.dev7+gabc", "0.100.0", "1.0")),
    ],
)
def test_versions_are_ordered_by_pep_440(version, module):
    assert route("attention", version).module == module


@pytest.mark.parametrize(
    "version", ["0.3.0", "0.25.1", "0.29.0rc1", "0.34.0", "0.1.dev19262", "dev"]
)
def test_an_unsupported_version_is_named(version):
    with pytest.raises(Unsupported, match=re.escape(version)):
        route("attention", version)


def test_tables_without_a_route_are_skipped_and_the_rest_collected(thresher):
    versions = {"versions": {"vllm": "0.31.0"}}
    flags = "collect --grid small --max-model-len 128 --tables"
    status, result, _ = thresher(f"{flags} gemm,context_attention", machine=versions)
    assert (status, list(result["tables"])) == (0, ["gemm"])
    assert result["skipped"] == {
        "context_attention": "attention needs vLLM >=0.26,<0.29 or >=0.35, and this is 0.31.0"
    }
    status, _, error = thresher(f"{flags} attention --out other", machine=versions)
    assert status == 1 and "every table was skipped" in error
