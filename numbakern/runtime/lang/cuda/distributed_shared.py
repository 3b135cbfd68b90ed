"""Distributed shared memory: rounds in which a cluster's blocks send each other words.

A cluster barrier would do, but it fences all of the GPU's memory, which takes longer than a short
kernel's work. Here a receiving block counts the bytes that have arrived, in an `mbarrier`.

Even and odd rounds are two series, each used without gaps from its start. A block must receive
every round in which it is sent anything. Round ``n + 4`` shares a counter with round n, so nobody
may send in it before the receiver has finished round n.
"""

from collections.abc import Callable
from typing import Any

from numbakern.runtime.lang.core import Pointer, cast, device_function, i32, i64, u32
from numbakern.runtime.lang.cuda.collectives import cluster_size, meet_cluster
from numbakern.runtime.lang.cuda.ptx import (
    instruction,
    is_hopper,
    shared_address,
    shared_array,
    sync_block,
    thread_index,
)
from numbakern.runtime.lang.loops import unroll

_COUNTERS = 4
_counters = shared_array(i64, _COUNTERS)
_open_counters = instruction(
    "".join(f"mbarrier.init.shared.b64 [$0+{8 * number}], 1;" for number in range(_COUNTERS))
    + "fence.mbarrier_init.release.cluster;",
    None,
    i32,
    ordered=True,
)
_expect_bytes = instruction(
    "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", None, i32, i32, ordered=True
)
_has_arrived = instruction(
    "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [$1], $2; selp.u32 $0, 1, 0, p;}",
    i32,
    i32,
    i32,
    ordered=True,
)


@device_function
def _counter_of(round_number: i32) -> i32:
    return shared_address(_counters() + (round_number & _COUNTERS - 1))


@device_function
def init_cluster_exchange() -> None:
    """Once, by every thread of the cluster."""
    if is_hopper() and cluster_size() > 1:
        if thread_index() == 0:
            _open_counters(_counter_of(0))
        meet_cluster()


def _sender(count: int) -> Callable[..., Any]:
    """Make ``send(round_number, rank, target, words)``. `target` is aligned to the words' size."""
    operands = ", ".join(f"${3 + number}" for number in range(count))
    kind, value = (f"v{count}.b32", f"{{{operands}}}") if count > 1 else ("b32", operands)
    store_in_block = instruction(
        "{.reg .u32 slot, counter;"
        "mapa.shared::cluster.u32 slot, $0, $2; mapa.shared::cluster.u32 counter, $1, $2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes."
        f"{kind} [slot], {value}, [counter];}}",
        None,
        *[i32] * (3 + count),
        ordered=True,
    )

    @device_function
    def send(round_number: i32, rank: i32, target: Pointer[Any], words: tuple[i32, ...]) -> None:
        if is_hopper() and cluster_size() > 1:
            store_in_block(shared_address(target), _counter_of(round_number), rank, *words)
        else:
            for number in unroll(count):
                cast(target, u32)[number] = words[number]

    return send


cluster_send_1_word, cluster_send_2_words, cluster_send_4_words = _sender(1), _sender(2), _sender(4)


@device_function
def cluster_receive(round_number: i32, words: i32) -> None:
    """By a whole block, which waits for that many words."""
    if is_hopper() and cluster_size() > 1:
        if thread_index() == 0:
            _expect_bytes(_counter_of(round_number), 4 * words)
        while not _has_arrived(_counter_of(round_number), round_number & _COUNTERS != 0):
            pass
    else:
        sync_block()
