"""Choosing the step for a batch on the GPU, and how finely to slice its inputs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numbakern.linear.cuda_step import Step
from numbakern.linear.cuda_step_codes import step_of_codes
from numbakern.linear.cuda_step_floats import step_of_floats
from numbakern.linear.cuda_step_halves import step_of_halves
from numbakern.linear.format import GROUP, Format
from numbakern.linear.records import HALF_WORDS, ROUNDED_WORDS
from numbakern.runtime.host.tracing import pure

#: Writing and adding a slice's sums takes about as long as multiplying this many inputs.
_SLICE_COST = 1500


class Form(NamedTuple):
    """A kind of step, for one size of set."""

    make_step: Callable[[Format, int], Step]
    record_words: int
    step_groups: int
    set_size: int
    #: The blocks whose registers fit a processor.
    resident: int

    def __str__(self) -> str:
        return f"{self.make_step.__name__.removeprefix('step_of_')}{self.set_size}"

    def lap_units(self, format_: Format) -> int:
        """A *lap* is the fewest units that make whole steps."""
        return max(self.step_groups // format_.unit_groups, 1)


CODES = [
    Form(step_of_codes, ROUNDED_WORDS, step_groups=4, set_size=set_size, resident=resident)
    for set_size, resident in ((4, 5), (8, 5), (16, 4))
]
HALVES = Form(step_of_halves, HALF_WORDS, step_groups=2, set_size=64, resident=3)
FLOATS = Form(step_of_floats, GROUP, step_groups=1, set_size=32, resident=3)
#: Beyond this, one set of halves is quicker than several of codes.
_MOST_FOR_CODES = 32


@pure
@functools.lru_cache(maxsize=1024)
def laps_in_a_slice(processors: int, resident: int, blocks: int, laps: int, lap_inputs: int) -> int:
    """Enough slices to fill the GPU, or a few more if they share the work out more evenly."""

    def busiest(slice_laps: int) -> int:
        turns = -(-blocks * -(-laps // slice_laps) // processors)
        return turns * (slice_laps * lap_inputs + _SLICE_COST)

    room = processors * resident
    fewest = max(room // blocks, 1)
    most = min(fewest + 3, max(4 * room // blocks, 1))  # which bounds the scratch memory
    return min((-(-laps // slices) for slices in range(fewest, most + 1)), key=busiest)


def form_for(rounds: bool, tokens: int) -> Form:
    if not rounds:
        return FLOATS
    if tokens > _MOST_FOR_CODES:
        return HALVES
    return next((form for form in CODES if tokens <= form.set_size), CODES[-1])
