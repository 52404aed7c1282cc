from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from planner.examples import MIB

from thresher.planner.allocator import Allocator


def test_a_rest_that_cannot_be_split_off_counts_as_allocated():
    allocator = Allocator()
    sizes = [allocator.take(n * MIB).size // MIB for n in (9, 8, 2, 21, 11)]
    assert sizes == [9, 8, 3, 22, 12]


def test_a_large_free_span_is_taken_whole_or_not_at_all():
    allocator = Allocator()
    allocator.release(allocator.take(64 * MIB))
    assert [allocator.take(n * MIB).size // MIB for n in (8, 44, 46)] == [8, 44, 64]


@given(st.lists(st.tuples(st.integers(1, 40 * MIB), st.booleans()), max_size=30))
def test_spans_never_overlap_and_all_are_accounted_for(steps):
    allocator, held = Allocator(), []
    for size, release in steps:
        held.append(allocator.take(size))
        assert size <= held[-1].size < size + 20 * MIB
        if release:
            allocator.release(held.pop(len(held) // 2))
    assert allocator.allocated == sum(span.size for span in held)
    spans = sorted((span.address, span.size) for span in held if span.size > MIB)
    assert all(start + size <= after for (start, size), (after, _) in pairwise(spans))
