"""Looking for NaN, on both devices."""

from collections.abc import Callable
from typing import Any

from numbakern.runtime.language import Pointer, helper, i64, u32
from numbakern.runtime.operands import Floats, read_float
from numbakern.runtime.team import Team

#: The values that one task reads.
SCANNED = 8192


def nan_scanner(team: Team) -> Callable[..., Any]:
    """Make ``scan(values, count, found, task)``, which sets `found` if it sees a NaN."""
    member, team_size = team.member, team.size

    @helper
    def scan(values: Floats, count: i64, found: Pointer[u32], task: i64) -> None:
        has_nan = False
        for at in range(task * SCANNED + member(), min((task + 1) * SCANNED, count), team_size):
            value = read_float(values, at)
            has_nan |= value != value
        if has_nan:
            found[0] = 1

    return scan
