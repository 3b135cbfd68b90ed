"""Grouping, admitting and fetching a call's misses on the GPU.

The host never learns whether there are any. So the steps share one launch, which is all that a call
without misses pays for them.
"""

from collections.abc import Callable
from typing import Any

from numbakern.cache import fbgemm_policies, policies
from numbakern.cache.cuda_fetch import RESIDENT, THREADS, blocks_to_fetch, copy_rows, order_jobs
from numbakern.cache.fbgemm_state import Policy, Ways
from numbakern.cache.misses import IS_GROUPED, LISTED, PROGRESS, Scratch, Slots, group, misses_in
from numbakern.cache.requests import Call
from numbakern.cache.sets import is_lfu
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

_GROUP, _ADMIT, _ORDER, _COPY, _STEPS = range(5)


def _settler(admit: Callable[..., None]) -> Callable[..., None]:
    """`admit` takes a task and then the `arguments`."""

    @nl.device_function
    def run_steps(
        scratch: Scratch, slots: Slots, addresses: Pointer[i64], counts_repeats: i32, arguments: Any
    ) -> None:
        misses = misses_in(scratch)
        while misses.tallies[LISTED]:
            step, task = nl.take_task(misses.tallies + PROGRESS, _STEPS)
            if step == _GROUP:
                if not misses.tallies[IS_GROUPED]:
                    group(task, scratch, counts_repeats)
            elif step == _ADMIT:
                admit(task, *arguments)
            elif step == _ORDER:
                order_jobs(task, misses, slots, addresses)
            elif step == _COPY:
                copy_rows(task, misses, slots)
            else:
                return
            nl.finish_task(misses.tallies + PROGRESS)

    return run_steps


_settle, _settle_as_fbgemm = _settler(policies.admit), _settler(fbgemm_policies.admit)


@jit.cuda_kernel(THREADS, RESIDENT)
def settle_misses(call: Call) -> None:
    """Each step shares out the misses among all threads."""
    nl.wait_for_inputs()
    state, request, _, scratch, _ = call
    _settle(scratch, state.slots, request.addresses, i32(is_lfu(state)), (state, scratch))


@jit.cuda_kernel(THREADS, RESIDENT)
def settle_misses_as_fbgemm(ways: Ways, policy: Policy, slots: Slots, scratch: Scratch) -> None:
    """Each step shares out the misses among all threads."""
    nl.wait_for_inputs()
    _settle_as_fbgemm(scratch, slots, nl.cast(0, i64), i32(0), (ways, policy, slots, scratch))


def settle(context: Any, call: Call) -> None:
    blocks = blocks_to_fetch(context, call.scratch.capacity, call.state.slots)
    context.launch(settle_misses, blocks, call)


def settle_as_fbgemm(
    context: Any, ways: Ways, policy: Policy, slots: Slots, scratch: Scratch
) -> None:
    blocks = blocks_to_fetch(context, scratch.capacity, slots)
    context.launch(settle_misses_as_fbgemm, blocks, ways, policy, slots, scratch)
