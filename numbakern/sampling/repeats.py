"""A short way through the samplers for a decoding loop, whose calls differ only in data and seed.

Checking a call takes longer than a short kernel. So when a shape, dtype and scalar settings come up
a second time, they are checked as in any other call, and what follows from them is kept. That costs
several calls' time, which settings that never repeat should not pay.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numbakern.runtime.dtypes import INT32, KERNEL_FLOATS
from numbakern.runtime.operands import ABSENT, IN_ORDER, Integers
from numbakern.runtime.place import Array, Native, Place
from numbakern.sampling.arguments import BACKENDS, Arguments, Settings, fresh_seed
from numbakern.sampling.plan import Draws, Tokens
from numbakern.sampling.rows import Batch
from numbakern.sampling.weighting import Weighting

_PLAIN_NUMBERS = frozenset((int, float))
_MOST_KEPT = 1024
#: The result's shape, and ``launch(place, values, seed, offset, ids)``.
_Checked = tuple[tuple[int, ...], Callable[..., None]]
#: None for a kind of call that has come up once.
_kept: dict[Any, _Checked | None] = {}


def _check(
    place: Place, name: str, array: Native, weighting: Weighting, settings: Settings, missing: int
) -> _Checked:
    given = Arguments(place, name, array)
    batch, filters = given.batch(), given.filters(*settings)
    layout: Any = batch[1:]  # this call's array is not kept alive

    def arguments_for(values: Any, seed: int, offset: int, ids: Any) -> tuple[Any, ...]:
        draws = Draws(IN_ORDER, Integers(ABSENT, 0, 0, seed), Integers(ABSENT, 0, 0, offset))
        return Batch(values, *layout), filters, draws, Tokens(ids, ABSENT, False, missing)

    return given.row_shape, BACKENDS[place].bind_sampler(place, weighting, batch, arguments_for)


def sample_again(
    place: Place,
    name: str,
    array: Native,
    weighting: Weighting,
    settings: Settings,
    seed: Any,
    offset: Any,
    missing: int,
) -> Array | None:
    """An int32 id for each row, or None for a call that must go the long way."""
    temperature, top_k, top_p, min_p, _ = settings
    if not (
        type(top_k) is type(offset) is int
        and {type(temperature), type(top_p), type(min_p)} <= _PLAIN_NUMBERS
        and (seed is None or (type(seed) is int and 0 <= seed < 2**63))
        and 0 <= offset < 2**63
        and place.is_dense(array)
    ):
        return None
    key = array.shape, array.dtype, place.device, weighting, settings, missing
    checked = _kept.get(key)
    if checked is None:
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        if key not in _kept or array.dtype not in KERNEL_FLOATS or not array.size:
            _kept[key] = None
            return None
        checked = _kept[key] = _check(place, name, array, weighting, settings, missing)
    shape, launch = checked
    seed, ids = fresh_seed(place) if seed is None else seed, place.empty(shape, INT32)
    launch(place, array, seed, offset, ids)
    return place.result(ids)
