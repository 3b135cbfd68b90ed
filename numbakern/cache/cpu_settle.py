"""Grouping, admitting and fetching a call's misses on the CPU."""

from typing import Any

from numbakern.cache import fbgemm_policies, policies
from numbakern.cache.cpu_fetch import fetch_rows
from numbakern.cache.fbgemm_state import Policy, Ways
from numbakern.cache.misses import LISTED, Scratch, Slots, group
from numbakern.cache.requests import Call
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.cpu.context import CpuContext

#: For each miss.
_GROUP_NANOSECONDS, _FETCH_NANOSECONDS = 20, 20
_ADMIT_NANOSECONDS, _FBGEMM_ADMIT_NANOSECONDS = 40, 150
_group, _admit = jit.CpuKernel(group), jit.CpuKernel(policies.admit)
_admit_as_fbgemm = jit.CpuKernel(fbgemm_policies.admit)


def _listed(scratch: Any) -> int:
    """Where the search leaves the number of misses."""
    return scratch.memory + 4 * LISTED


def settle(context: CpuContext, call: Call) -> None:
    state, request, _, scratch, _ = call
    misses, counts_repeats = _listed(scratch), state.uses != nl.ABSENT
    context.launch_counted(_group, misses, _GROUP_NANOSECONDS, scratch, counts_repeats)
    context.launch_counted(_admit, misses, _ADMIT_NANOSECONDS, state, scratch)
    context.launch_counted(
        fetch_rows, misses, _FETCH_NANOSECONDS, scratch, state.slots, request.addresses
    )


def settle_as_fbgemm(
    context: CpuContext, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch
) -> None:
    misses = _listed(scratch)
    context.launch_counted(_group, misses, _GROUP_NANOSECONDS, scratch, False)
    context.launch_counted(
        _admit_as_fbgemm, misses, _FBGEMM_ADMIT_NANOSECONDS, ways, policy, slots, scratch
    )
    context.launch_counted(fetch_rows, misses, _FETCH_NANOSECONDS, scratch, slots, nl.ABSENT)
