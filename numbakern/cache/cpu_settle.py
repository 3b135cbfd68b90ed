"""Grouping, admitting and fetching a call's misses on the CPU."""

from typing import Any

from numbakern.cache import fbgemm_policies, policies
from numbakern.cache.cpu_fetch import fetch_rows
from numbakern.cache.fbgemm_state import Policy, Ways
from numbakern.cache.misses import LISTED, Scratch, Slots, group
from numbakern.cache.requests import Call
from numbakern.runtime.cpu.kernel import CpuKernel
from numbakern.runtime.dtypes import INT32
from numbakern.runtime.operands import ABSENT
from numbakern.runtime.place import Place
from numbakern.runtime.sweep import TASK_ITEMS

_group, _admit = CpuKernel(group), CpuKernel(policies.admit)
_admit_as_fbgemm = CpuKernel(fbgemm_policies.admit)


def _listed(scratch: Any) -> int:
    return int(scratch.memory[4 * LISTED : 4 * LISTED + 4].view(INT32)[0])


def settle(place: Place, call: Call) -> None:
    state, request, _, scratch, _ = call
    if count := _listed(scratch):
        tasks = -(-count // TASK_ITEMS)
        _group.launch(tasks, 20 * count, scratch, int(state.uses != ABSENT))
        _admit.launch(tasks, 40 * count, state, scratch)
        fetch_rows.launch(tasks, 20 * count, scratch, state.slots, request.addresses)


def settle_as_fbgemm(
    place: Place, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch
) -> None:
    if count := _listed(scratch):
        tasks = -(-count // TASK_ITEMS)
        _group.launch(tasks, 20 * count, scratch, 0)
        _admit_as_fbgemm.launch(tasks, 150 * count, ways, policy, slots, scratch)
        fetch_rows.launch(tasks, 20 * count, scratch, slots, ABSENT)
