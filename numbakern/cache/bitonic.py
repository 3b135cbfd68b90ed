"""The bitonic network by which FBGEMM ranks a set's ways.

It is not stable, so only the same network gives up the same way among equals. In each stage, places
whose numbers differ by a mask swap their ways if the lower place has the higher cost.
"""

from collections.abc import Callable
from typing import Any

from numbakern.cache.misses import WAYS
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

_MASKS = (1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1)
_STAGES = len(_MASKS)
_AllWays = nl.Vec(i64, WAYS)


def _vector_network(masks: tuple[int, ...]) -> Callable[..., Any]:
    """Make ``run(costs, ways)``, which gives the ways after these stages."""
    if not masks:
        return nl.device_function(lambda costs, ways: ways)
    later_stages = _vector_network(masks[1:])
    partners = nl.shuffler([place ^ masks[0] for place in range(WAYS)])
    lows = nl.shuffler([min(place, place ^ masks[0]) for place in range(WAYS)])
    highs = nl.shuffler([max(place, place ^ masks[0]) for place in range(WAYS)])

    @nl.device_function
    def run(costs: Any, ways: Any) -> Any:
        swaps = lows(costs) > highs(costs)
        return later_stages(
            nl.select(swaps, partners(costs), costs), nl.select(swaps, partners(ways), ways)
        )

    return run


_run_on_vectors = _vector_network(_MASKS)


def _rank_in_vectors(costs: Pointer[i64], order: Pointer[i32]) -> None:
    nl.store(
        order, nl.resize(i32, _run_on_vectors(nl.load(_AllWays, costs), nl.lane_indices(_AllWays)))
    )


def _rank_in_registers(costs: Pointer[i64], order: Pointer[i32]) -> None:
    for way in nl.unroll(WAYS):
        order[way] = way
    for stage in nl.unroll(_STAGES):
        for low in nl.unroll(WAYS):
            high = low ^ _MASKS[stage]
            if low < high:
                a, b, way_a, way_b = costs[low], costs[high], order[low], order[high]
                costs[low], costs[high] = min(a, b), max(a, b)
                order[low], order[high] = way_b if a > b else way_a, way_a if a > b else way_b


#: ``rank_ways(costs, order)`` writes the ways into `order`, cheapest first. It may reorder `costs`.
rank_ways = nl.device_function(_rank_in_vectors, on_gpu=_rank_in_registers)
