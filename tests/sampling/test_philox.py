import numpy as np
import pytest

from numbakern.runtime import jit
from numbakern.runtime.host.cpu.context import CpuContext
from numbakern.runtime.lang import Pointer, i64, u32
from numbakern.sampling.philox import philox


@jit.CpuKernel
def run_philox(task: i64, given: Pointer[i64], words: Pointer[u32]):
    words[0], words[1], words[2], words[3] = philox(given[0], given[1], given[2], given[3])


@pytest.mark.parametrize(
    ("seed_offset_lane_draw", "expected"),
    [  # Random123's known answers: all zeros, all ones, and the digits of pi
        ((0, 0, 0, 0), "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ((2**64 - 1, 2**64 - 1, 2**32 - 1, 2**32 - 1), "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            (0x299F31D0A4093822, 0x85A308D3243F6A88, 0x13198A2E, 0x03707344),
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_known_answers(seed_offset_lane_draw, expected):
    words = np.zeros(4, np.uint32)
    with CpuContext() as context:
        context.launch(run_philox, 1, 0, np.array(seed_offset_lane_draw, np.uint64), words)
    assert " ".join(f"{word:08x}" for word in words) == expected
