"""Operations that a warp, a block or a cluster of blocks does together.

Every thread of the group must call them. Sums are taken in a fixed order. Before Hopper a cluster
is one block.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from numbakern.runtime.lang.core import (
    Pointer,
    Typed,
    device_function,
    f32,
    i32,
    i64,
    intrinsic,
    u32,
)
from numbakern.runtime.lang.cuda.ptx import (
    WARP,
    block_index,
    inline_ptx,
    instruction,
    is_hopper,
    shared_array,
    sync_block,
    thread_index,
)
from numbakern.runtime.lang.groups import ThreadGroup
from numbakern.runtime.lang.loops import unroll


def _shuffle(mode: str, clamp: int) -> Any:
    """Make ``shuffle(value, lane or distance)`` for 32-bit and 64-bit values."""

    def shuffle(value: Any, lane: Any) -> Typed:
        kind = types.unliteral(value)
        step = f"shfl.sync.{mode}.b32 {{}}, {{}}, $2, {clamp}, -1;"
        text = step.format("$0", "$1")
        if kind.bitwidth == 64:
            steps = step.format("a", "a") + step.format("b", "b")
            text = "{.reg .b32 a, b; mov.b64 {a, b}, $1;" + steps + "mov.b64 $0, {a, b};}"
        return inline_ptx(text, kind, kind, i32, ordered=True)()

    return intrinsic(shuffle)


shuffle = _shuffle("idx", 31)
#: Its lane is counted within each four lanes.
shuffle_in_four = _shuffle("idx", 28 << 8 | 31)
shuffle_xor = _shuffle("bfly", 31)
shuffle_up = _shuffle("up", 0)
#: A word whose bit `i` tells whether lane `i` passed a true value.
ballot = instruction(
    "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}", u32, u32, ordered=True
)
#: A word whose bit `i` tells whether lane `i` passed the same value as this lane.
match_any = instruction("match.any.sync.b32 $0, $1, -1;", u32, i32, ordered=True)


@device_function
def lane_index() -> i32:
    return i32(thread_index() & WARP - 1)


@device_function
def warp_index() -> i32:
    """This warp's number in its block."""
    return i32(thread_index() >> 5)


#: ``warp_uniform(value)`` tells the assembler that all lanes have one value, and so branch on it
#: together. After any branch that they might not, it leaves its uniform registers unused.
warp_uniform = device_function(lambda value: value, on_gpu=lambda value: shuffle(value, 0))


@device_function
def uniform_warp_index() -> i32:
    return warp_uniform(warp_index())


def thread_block(threads: int) -> ThreadGroup:
    return ThreadGroup(threads, thread_index, sync_block, shared_array)


def warp_reduction(combine: Callable[[Any, Any], Any]) -> Any:
    """Make ``reduce(value, first=1, last=32)``, which gives every lane the combined value.

    It combines lanes whose numbers differ only in the bits from `first` up to below `last`.
    """

    @device_function
    def reduce(value: Any, first: i64 = 1, last: i64 = WARP) -> Any:
        for step in unroll(5):
            if first <= 16 >> step < last:
                value = combine(value, shuffle_xor(value, 16 >> step))
        return value

    return reduce


def _block_reduction(combine: Callable[[Any, Any], Any], reduce_warp: Any, dtype: Any) -> Any:
    """Make ``reduce(value, warps)``. A barrier must come between two calls of one reduction."""
    partials = shared_array(dtype, WARP)

    @device_function
    def reduce(value: Any, warps: i64) -> Any:
        value = reduce_warp(dtype(value))
        if lane_index() == 0:
            partials()[warp_index()] = value
        sync_block()
        value = partials()[0]
        for warp in unroll(warps - 1):
            value = combine(value, partials()[warp + 1])
        return value

    return reduce


@device_function
def _add_floats(a: f32, b: f32) -> f32:
    return a + b


@device_function
def _add_integers(a: i32, b: i32) -> i32:
    return i32(a + b)


@device_function
def _larger(a: Any, b: Any) -> Any:
    return max(a, b)


warp_sum, warp_integer_sum_by_shuffles = warp_reduction(_add_floats), warp_reduction(_add_integers)
warp_max_by_shuffles = warp_reduction(_larger)
_warp_max_at_once = instruction("redux.sync.max.s32 $0, $1, -1;", i32, i32, ordered=True)


@device_function
def warp_max(value: i32) -> i32:
    return _warp_max_at_once(value) if is_hopper() else warp_max_by_shuffles(i32(value))


_warp_total_at_once = instruction("redux.sync.add.s32 $0, $1, -1;", i32, i32, ordered=True)


@device_function
def warp_integer_sum(value: i32) -> i32:
    return _warp_total_at_once(value) if is_hopper() else warp_integer_sum_by_shuffles(i32(value))


block_sum = _block_reduction(_add_floats, warp_sum, f32)
block_integer_sum = _block_reduction(_add_integers, warp_integer_sum_by_shuffles, i32)


def block_maximum() -> Any:
    """Make another `block_max`, which may follow the first with no barrier between."""
    return _block_reduction(_larger, warp_max, i32)


block_max = block_maximum()


def _warp_scan(operation: str, dtype: Any) -> Any:
    """Make ``scan(value)``, which gives the running value through this lane.

    The shuffle itself tells whether a lane that far below exists, which spares five comparisons.
    """
    steps = "".join(
        f"shfl.sync.up.b32 below|p, mine, {1 << step}, 0, -1; @p {operation} mine, below, mine;"
        for step in range(5)
    )
    text = f"{{.reg .pred p; .reg .b32 mine, below; mov.b32 mine, $1; {steps} mov.b32 $0, mine;}}"
    return instruction(text, dtype, dtype, ordered=True)


warp_prefix_sum, warp_prefix_count = _warp_scan("add.rn.f32", f32), _warp_scan("add.s32", i32)


@device_function
def warp_prefix_max(running: Any) -> Any:
    for step in unroll(5):
        running = max(running, shuffle_up(running, 1 << step))  # the lowest get their own
    return running


def _block_scan(combine: Callable[[Any, Any], Any], scan_warp: Any, dtype: Any) -> Any:
    """Make ``scan(value, warps)``, which gives the running value through this thread, and the last.

    Zero must be neutral for `combine`. A barrier must come between two calls of one scan.
    """
    partials = shared_array(dtype, WARP)

    @device_function
    def scan(value: Any, warps: i64) -> tuple[Any, Any]:
        running = scan_warp(dtype(value))
        if lane_index() == WARP - 1:
            partials()[warp_index()] = running
        sync_block()
        through = partials()[min(lane_index(), i32(warps - 1))]
        for step in unroll(5):
            if 1 << step < warps:
                below = shuffle_up(through, 1 << step)
                through = combine(below if lane_index() >= 1 << step else dtype(0), through)
        before = shuffle(through, warp_index() - 1)
        return combine(before if warp_index() else dtype(0), running), shuffle(through, warps - 1)

    return scan


block_prefix_sum = _block_scan(_add_floats, warp_prefix_sum, f32)
block_prefix_max = _block_scan(_larger, warp_prefix_max, i32)
_count_partials = shared_array(i32, WARP)


@device_function
def block_prefix_count(value: i32, warps: i64) -> tuple[i32, i32]:
    """`block_prefix_sum` for integers, whose sums need no order."""
    running = warp_prefix_count(value)
    if lane_index() == WARP - 1:
        _count_partials()[warp_index()] = running
    sync_block()
    partial = _count_partials()[lane_index()] if lane_index() < warps else i32(0)
    before = warp_integer_sum(partial if lane_index() < warp_index() else i32(0))
    return i32(before + running), warp_integer_sum(partial)


_cluster_rank = instruction("mov.u32 $0, %cluster_ctarank;", i32)
_cluster_size = instruction("mov.u32 $0, %cluster_nctarank;", i32)
_sync_cluster = instruction("barrier.cluster.arrive; barrier.cluster.wait;", None, ordered=True)
_meet_cluster = instruction(
    "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", None, ordered=True
)


@intrinsic
def _map_to_block(pointer: Any, rank: Any) -> Typed:
    _, emit_mapping = inline_ptx("mapa.u64 $0, $1, $2;", i64, i64, i32)()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.ptrtoint(args[0], context.get_value_type(i64))
        return builder.inttoptr(
            emit_mapping(context, builder, None, [address, args[1]]), args[0].type
        )

    return pointer(pointer, i32), emit


@device_function
def cluster_rank() -> i32:
    """This block's number in its cluster."""
    return _cluster_rank() if is_hopper() else i32(0)


@device_function
def cluster_size() -> i32:
    return _cluster_size() if is_hopper() else i32(1)


@device_function
def cluster_index() -> i32:
    """Not `%clusterid`, which the assembler works out in float32: it is wrong past 2**24 blocks."""
    return i32(u32(block_index()) // u32(cluster_size()))


@device_function
def meet_cluster() -> None:
    """Wait until the cluster's other blocks have come this far. It orders no writes."""
    if is_hopper() and cluster_size() > 1:
        _meet_cluster()


@device_function
def sync_cluster() -> None:
    """A barrier, after which the cluster's threads see each other's writes."""
    if is_hopper() and cluster_size() > 1:
        _sync_cluster()
    else:
        sync_block()


@device_function
def map_shared_rank(pointer: Pointer[Any], rank: i32) -> Pointer[Any]:
    """The same spot in the shared memory of the cluster's block `rank`, which must be running."""
    return _map_to_block(pointer, rank) if is_hopper() else pointer
