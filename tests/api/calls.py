"""One valid call of every public function, with all its array arguments."""

import functools

import numpy as np
import pytest

import numbakern as nk
from tests.api import cache_calls, linear_calls, sampling_calls

#: The arguments that a call changes.
CHANGED = {"lxu_cache_state", "lxu_cache_weights", "lru_state", "lfu_state", "uvm_cache_stats"}
CHANGED |= sampling_calls.COUNTERS | sampling_calls.FURTHER_OUTPUTS
OUTPUTS = {"out", "lxu_cache_locations_output"}


@functools.cache
def calls(device):
    """``name: (function, arguments)``, whose arrays are NumPy's and must be copied for a call."""
    families = sampling_calls, cache_calls, linear_calls
    found = (call for family in families for call in family.calls(device))
    return {name: (function, arguments) for name, function, arguments in found}


def call_named(name, device):
    if name not in calls(device.name):
        pytest.skip(f"{name} takes only host arrays")
    return calls(device.name)[name]


def converted(arguments, convert):
    return {
        name: convert(value) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def as_lists(result):
    if isinstance(result, tuple):
        return [as_lists(part) for part in result]
    return result.tolist() if hasattr(result, "tolist") else result


def outcome(function, arguments):
    """A call's result and all its arrays afterwards, in a form that compares NaN as equal."""
    result = function(**arguments)
    if function is nk.cache.get_unique_indices:  # the rest is unspecified
        result = tuple(part[: int(result[1][0])] for part in result)
    return repr(
        [as_lists(result), *(as_lists(arguments[n]) for n in sorted(CHANGED & {*arguments}))]
    )


NAMES = list(calls("cpu"))
