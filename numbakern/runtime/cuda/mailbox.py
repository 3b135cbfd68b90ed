"""Rounds in which a cluster's threads send each other pairs of floats.

A cluster barrier would do, but it fences all of the GPU's memory, which takes longer than a short
kernel's work. Here a receiving block counts the bytes that have arrived, in an `mbarrier`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime.cuda.collectives import cluster_size, meet_cluster
from numbakern.runtime.cuda.ptx import (
    instruction,
    is_hopper,
    shared_array,
    sync_block,
    thread_number,
)
from numbakern.runtime.language import Pointer, address_of, f32, helper, i32, i64

_shared_address = instruction(
    "{.reg .u64 a; cvta.to.shared.u64 a, $1; cvt.u32.u64 $0, a;}", i32, i64
)
_open_counters = instruction(
    "mbarrier.init.shared.b64 [$0], 1; mbarrier.init.shared.b64 [$0+8], 1;"
    "fence.mbarrier_init.release.cluster;",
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
_send_pair = instruction(
    "{.reg .u32 slot, counter;"
    "mapa.shared::cluster.u32 slot, $0, $2; mapa.shared::cluster.u32 counter, $1, $2;"
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 "
    "[slot], {$3, $4}, [counter];}",
    None,
    i32,
    i32,
    i32,
    f32,
    f32,
    ordered=True,
)


class Mailbox(NamedTuple):
    """Rounds are numbered from 0. A block must receive in every round in which it is sent anything.

    Two rounds are kept, so each block must send in every round: that stops others getting further
    ahead of it.
    """

    #: ``open()``, once, by every thread of the cluster.
    open: Callable[..., Any]
    #: ``send(round, rank, slot, a, b)`` fills a slot in the block `rank`.
    send: Callable[..., Any]
    #: ``receive(round, count)``, by a whole block, waits for `count` pairs and points to the slots.
    receive: Callable[..., Any]


def mailbox(slots: int) -> Mailbox:
    pairs, counters = shared_array(f32, 2 * 2 * slots), shared_array(i64, 2)

    @helper
    def slots_of(number: i32) -> Pointer[f32]:
        return pairs() + (number & 1) * 2 * slots

    @helper
    def counter_of(number: i32) -> i32:
        return _shared_address(address_of(counters() + (number & 1)))

    @helper
    def open_mailbox() -> None:
        if is_hopper() and cluster_size() > 1:
            if thread_number() == 0:
                _open_counters(counter_of(0))
            meet_cluster()

    @helper
    def send(number: i32, rank: i32, slot: i32, a: f32, b: f32) -> None:
        pair = slots_of(number) + 2 * slot
        if is_hopper() and cluster_size() > 1:
            _send_pair(_shared_address(address_of(pair)), counter_of(number), rank, a, b)
        else:
            pair[0], pair[1] = a, b

    @helper
    def receive(number: i32, count: i32) -> Pointer[f32]:
        if is_hopper() and cluster_size() > 1:
            if thread_number() == 0:
                _expect_bytes(counter_of(number), 8 * count)
            while not _has_arrived(counter_of(number), number >> 1 & 1):
                pass
        else:
            sync_block()
        return slots_of(number)

    return Mailbox(open_mailbox, send, receive)
