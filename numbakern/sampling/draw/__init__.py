"""Drawing a token by weight, from the splits' sums, while reading little of the row again.

A draw picks a split, a tile, a group and then a token, with a fresh uniform each time. A search for
a point in the row's running sum goes down the same way, with what is left of its target.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i64
from numbakern.sampling.ordering import cut_above
from numbakern.sampling.philox import Uniforms
from numbakern.sampling.rows import Row
from numbakern.sampling.settings import first_in_row
from numbakern.sampling.weighting import Weighting

#: A random draw passes over an entry with less than this share, whose tokens might all underflow.
NEGLIGIBLE = 2.0**-33


def make_draw_and_seek(
    weighting: Weighting, dtype: np.dtype, make_descend: Callable[..., Any]
) -> tuple[Any, Any]:
    """Make those two steps from a device's `descend`."""
    descend_at_random = make_descend(weighting, dtype, is_random=True)
    descend_to_target = make_descend(weighting, dtype, is_random=False)
    nothing = weighting.nothing

    @nl.device_function
    def draw(row: Row, work: Any, row_max: f32, cut: i64, uniforms: Uniforms) -> i64:
        return descend_at_random(row, work, row_max, cut, uniforms, f32(0))

    @nl.device_function
    def seek(row: Row, work: Any, row_max: f32, target: f32) -> i64:
        return descend_to_target(
            row, work, row_max, cut_above(f32(nothing)), first_in_row(), target
        )

    return draw, seek
