"""Writing a row on the CPU. Each of its tasks writes a part, and reads only what may be kept."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i64
from numbakern.sampling.epilogue import Epilogue, make_transform
from numbakern.sampling.rows import GROUP, TILE, Row, tiles_of
from numbakern.sampling.rows.cpu import (
    Values,
    Work,
    make_tile_reader,
    reaches,
    splits_in,
    write_group,
)
from numbakern.sampling.weighting import Weighting


def make_write_row(weighting: Weighting, dtype: np.dtype) -> Callable[..., Any]:
    read_kept, transform = make_tile_reader(weighting, dtype).kept, make_transform(weighting)
    nothing = weighting.nothing

    @nl.device_function
    def write_row(row: Row, work: Work, epilogue: Epilogue, target: nl.Floats, start: i64) -> None:
        dropped = transform(nl.splat(Values, nothing), epilogue, row.scale)
        for split in splits_in(row, work, work.part[0]):
            is_read = reaches(row, work, split, epilogue.cut)
            for tile in tiles_of(row, split):
                first, source, lowest = tile * TILE, work.tile, f32(nothing)
                if is_read:
                    source, _, lowest = read_kept(row, work, tile, epilogue.cut)
                for at in nl.span(0, min(row.length - first, TILE), GROUP):
                    values = dropped
                    if is_read:
                        values = nl.load(Values, source + at)
                        values = nl.select(values >= lowest, values, nothing)
                        values = transform(values, epilogue, row.scale)
                    write_group(work, values, target, start + first + at, row.length - first - at)

    return write_row
