"""The arithmetic of the GPU's GEMM, on tensor cores: in `int8`, `half` or `tf32`.

An iteration of the main loop multiplies a warp's 32 rows by a token tile, over a few groups of K.
The rows' units lie in shared memory, still packed. Each lane unpacks just the quads that tensor
cores expect of it, its *fragments*: two in each group, of every eighth row from ``lane // 4``.
Scales would be decoded four times over in that way, so each lane decodes those of one row, and
passes them on through shared memory.

A lane's sums are [tokens / 8, rows / 16, MMA_SUMS], indexed by `n` and `m`, in the order that
`runtime.lang.cuda.mma` gives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.formats import GROUP_QUADS, Format
from numbakern.linear.repack.cuda import TILE_ROWS, read_staged_row, staged_row, staged_words
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

#: A lane's sums from one MMA instruction.
MMA_SUMS = 4
#: The MMA instructions that cover a warp's rows.
WARP_MMAS = nl.WARP // nl.MMA_ROWS
LANE_ROWS = 2 * WARP_MMAS
#: A lane's quads of one group, as [WARP_MMAS, first or second, upper or lower row].
LANE_QUADS = 2 * LANE_ROWS


@nl.device_function
def _keep_exponent(units: Pointer[u32], exponent: i32, sums: Pointer[f32]) -> i32:
    return exponent


@nl.device_function
def _keep_sums(exponent: i32, divisors: Pointer[f32], sums: Pointer[f32]) -> None:
    return None


class MainLoop(NamedTuple):
    """The device functions that the GEMM kernel's main loop calls."""

    #: For each group, the words that a lane keeps, and the words that a warp shares.
    fragment_words: int
    shared_words: int
    #: ``unpack(units, group, exponent, fragments, shared)`` reads one group of the rows' `units`.
    unpack: Callable[..., Any]
    #: ``add_group(fragments, shared, activations, sums)``.
    add_group: Callable[..., Any]
    #: These two serve `half`, which explains a row's exponent.
    raise_exponent: Callable[..., Any] = _keep_exponent
    finish: Callable[..., Any] = _keep_sums


def quad_gap(format_: Format) -> int:
    """From a lane's first quad to its second. Neighbours from a grid share most of their work."""
    return 1 if format_.codes and format_.codes.grid and format_.codes.parts == 1 else 4


@nl.device_function
def first_quad(gap: i64) -> i32:
    """This lane's, in a group. Any order will do, since weights and inputs are in the same one."""
    return i32(nl.lane_index() & 3 if gap == 4 else 2 * (nl.lane_index() & 3))


def make_locate_quad(format_: Format) -> Callable[..., Any]:
    """Make ``locate(units, group, number)``: the unit and quad for one of the `LANE_QUADS`."""
    tile_words, gap = staged_words(format_), quad_gap(format_)

    @nl.device_function
    def locate(units: Pointer[u32], group: i64, number: i64) -> tuple[Any, i64]:
        tile, quad = (number >> 2) * 2 + (number & 1), (number >> 1 & 1) * gap
        unit = staged_row(units + tile * tile_words, nl.lane_index() >> 2)
        return unit, group * GROUP_QUADS | quad | first_quad(gap)

    return locate


def make_read_own_unit(format_: Format) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make a local array, and ``read(units, words)``, which fills it with this lane's own row.

    The compiler drops the loads of words that are not used.
    """
    tile_words = staged_words(format_)

    @nl.device_function
    def read(units: Pointer[u32], words: Pointer[u32]) -> None:
        tile, row = nl.lane_index() // TILE_ROWS, i32(nl.lane_index() % TILE_ROWS)
        read_staged_row(units + tile * tile_words, row, tile_words // TILE_ROWS, words)

    return nl.local_array(u32, tile_words // TILE_ROWS), read


@nl.device_function
def share(shared: Pointer[u32], number: i64, word: u32) -> None:
    """shared: [numbers, 8, LANE_ROWS]."""
    shared[nl.lane_index() % 8 * LANE_ROWS + nl.lane_index() // 8 + number * nl.WARP] = word


@nl.device_function
def read_shared(shared: Pointer[u32], count: i64, words: Pointer[u32]) -> None:
    """words: [count, LANE_ROWS], for the rows whose fragments and sums this lane holds."""
    for number in nl.unroll(count):
        four = nl.load_4_words(shared + (nl.lane_index() & -LANE_ROWS) + number * nl.WARP)
        for i in nl.unroll(LANE_ROWS):
            words[number * LANE_ROWS + i] = four[i]
