"""Writing a row on the GPU. A warp writes the splits that it reduced."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i64
from numbakern.sampling.epilogue import Epilogue, make_transform
from numbakern.sampling.ordering import lowest_kept
from numbakern.sampling.rows import TILE, Row, tiles_of
from numbakern.sampling.rows.cuda import (
    HELD,
    Work,
    fill,
    held_values,
    keep_only,
    make_tile_reader,
    my_share,
    write_tile,
)
from numbakern.sampling.weighting import Weighting


def make_write_row(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_tile, transform = make_tile_reader(weighting, dtype), make_transform(weighting)
    nothing = weighting.nothing

    @nl.device_function
    def write_row(row: Row, work: Work, epilogue: Epilogue, target: nl.Floats, start: i64) -> None:
        values = held_values()
        for turn, split in enumerate(my_share(row.splits)):
            split_max = nl.shuffle(work.turn_max[0], turn)
            for tile in tiles_of(row, split):
                if split_max >= lowest_kept(epilogue.cut, tile * TILE):
                    read_tile(row, tile, values)
                    keep_only(values, tile, epilogue.cut, f32(nothing))
                else:
                    fill(values, f32(nothing))
                for held in nl.unroll(HELD):
                    values[held] = transform(values[held], epilogue, row.scale)
                write_tile(row, tile, values, target, start)

    return write_row
