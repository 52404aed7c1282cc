"""Turns one layer's launches into those of the step's other layers.

A chunk of a new size has no launches to repeat, and preparing them for every layer would cost the
host more than a short chunk saves the GPU. But layers differ only in their number and addresses.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from thresher.attention.backends.sm90.launch import cache_maps, query_map
from thresher.attention.backends.triton.arguments import strided
from thresher.attention.call import Call
from thresher.gpu.launches import Launch, address
from thresher.paging.cache import location
from thresher.policy.rule import Phase

ALIGNMENT = 16
"""Triton compiles a kernel anew for an address that is no multiple of this."""


class Layer(NamedTuple):
    """All that launches take from a call, besides its step."""

    likeness: Hashable  # equal if one layer's launches can be turned into the other's
    places: list[object]  # addresses, and arguments that hold one; None for what it lacks
    number: int

    @classmethod
    def of(cls, call: Call) -> Self:
        kv, softmax, skipping = call.kv, call.softmax, call.skipping
        tensors = [call.q, call.out, softmax.sinks, *map(call.counters.get, Phase)]
        likeness: list[Hashable] = [softmax.scale, softmax.softcap, skipping.first_head]
        for thresholds in skipping.prefill, skipping.decode:
            tensors.append(thresholds.table if thresholds else None)
            likeness.append(thresholds and thresholds.per_key)
        places: list[object] = []
        for own in (*map(location, tensors), *kv.location):
            places.append(own and own[0])
            likeness.append(own and (own[0] % ALIGNMENT, own[1:]))
        places += query_map(call), *cache_maps(call).values()
        if kv.k_scale is not None:
            places += address(strided(kv.k_scale)), address(strided(kv.v_scale))
        likeness += map(places.index, places)  # which of them are the same
        return cls(tuple(likeness), places, skipping.layer)


@dataclass
class Pattern:
    launches: list[Launch]
    layer: Layer

    @cached_property
    def _slots(self) -> list[list[tuple[int, int]]]:
        """Each launch's arguments that are the layer's, with their index in its places, or -1 for
        its number. They are found by value, as no size or stride is as large as an address."""
        sources = {place: source for source, place in enumerate(self.layer.places) if place}
        return [
            [
                (slot, -1 if name == "layer" else sources[value])
                for slot, (name, value) in enumerate(zip(names, values, strict=True))
                if name == "layer" or value in sources
            ]
            for _, names, values, _ in self.launches
        ]

    def launch(self, layer: Layer) -> list[Launch]:
        own, launches = [*layer.places, layer.number], []
        for (_, names, values, bind), slots in zip(self.launches, self._slots, strict=True):
            values = values.copy()
            for slot, source in slots:
                values[slot] = own[source]
            (run := bind(values))()
            launches.append(Launch(run, names, values, bind))
        return launches
