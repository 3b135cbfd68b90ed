"""However wrong an argument is, a call returns, or raises a clear error and changes nothing."""

import ctypes
import inspect
import mmap
import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.calls import CHANGED, NAMES, OUTPUTS, call_named, converted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
DTYPES = ["f2", "f4", "f8", "c8", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "?", ml_dtypes.bfloat16]
SHAPES = [
    (),
    (0,),
    (1,),
    (3,),
    (71,),
    (0, 70),
    (3, 0),
    (3, 1),
    (1, 70),
    (3, 70),
    (2, 32),
    (3, 2, 0),
]
EXTREMES = [0, -1, 1, 70, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]
OBJECTS = [
    *EXTREMES,
    *(
        None,
        True,
        2**64,
        10**400,
        0.5,
        -0.0,
        1e300,
        float("nan"),
        float("inf"),
        1j,
        "",
        "q4_k",
        b"1",
    ),
    *(
        [],
        [[]],
        [1, [2]],
        [None],
        ["a"],
        [2**70],
        [0.5] * 3,
        [-1] * 3,
        (1, 2),
        {},
        {1},
        object(),
        int,
    ),
    *(
        range(3),
        range(2**62),
        range(2**70),
        np.float16(2),
        np.uint64(2**63),
        np.array(["a"]),
        np.str_("a"),
    ),
    *(
        np.array([None]),
        np.ma.zeros(3),
        np.zeros(3, "M8[s]"),
        np.zeros(3, "i4,i4"),
        np.ones(3, "f4"),
    ),
]


def fenced(array, at_end):
    """A copy beside a page that nothing may read, so that a stray access ends the process."""
    page, size = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(whole.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes) * at_end
    copy = whole[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@st.composite
def spoiled_arrays(draw, good):
    """Like the array `good`, but for its shape, its dtype or its values."""
    shapes = [*SHAPES, good.shape[::-1], good.shape[1:], (*good.shape, 1)]
    shapes += [(*good.shape[:-1], good.shape[-1] + step) for step in (-1, 1)]
    shape = draw(st.just(good.shape) | st.sampled_from(shapes))
    dtype = draw(st.just(good.dtype) | st.sampled_from(DTYPES))
    values = np.resize(good, shape).astype(float if good.dtype.kind == "f" else np.int64)
    extremes = EXTREMES + [np.nan, np.inf, -np.inf, 3e38] * (good.dtype.kind == "f")
    for step in draw(st.lists(st.integers(1, 3), max_size=2)):
        values.reshape(-1)[step - 1 :: step] = draw(st.sampled_from(extremes))
    with np.errstate(all="ignore"):
        return values.astype(dtype)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=int(os.environ.get("BAD_INPUT_EXAMPLES", 150)))
@given(data=st.data())
def test_any_argument_may_be_wrong(device, name, data):
    function, good = call_named(name, device)
    at_end = data.draw(st.booleans())
    place = device.array if device.name != "cpu" else lambda array: fenced(array, at_end)
    arguments = converted(good, place)
    arrays = [key for key, value in good.items() if isinstance(value, np.ndarray)]
    parameters = list(inspect.signature(function).parameters)
    for key in data.draw(
        st.lists(st.sampled_from(parameters + arrays * 2), min_size=1, max_size=2)
    ):
        model = good[key] if key in arrays else np.zeros(3, np.int32)
        wrong = [st.sampled_from(OBJECTS), *[spoiled_arrays(model).map(place)] * 2]
        wrong += [st.sampled_from([arguments[other] for other in arrays])] if arrays else []
        arguments[key] = data.draw(st.one_of(wrong), label=key)
    before = {
        key: value.copy() for key, value in arguments.items() if type(value) is device.xp.ndarray
    }
    written = [arguments.get(key) for key in CHANGED | OUTPUTS]
    try:
        function(**arguments)
    except (TypeError, ValueError, IndexError) as error:
        assert "; expected " in str(error), error
        written = []
    for key, copy in before.items():
        if not any(arguments[key] is array for array in written):
            assert arguments[key].tobytes() == copy.tobytes(), f"{key} has changed"


@pytest.mark.parametrize("name", NAMES)
def test_an_endless_array_is_refused_at_once(device, name):
    """Broadcast along one axis, it takes no memory until someone copies it."""
    function, good = call_named(name, device)
    arguments = converted(good, device.array)
    for key, value in good.items():
        for axis in range(value.ndim if isinstance(value, np.ndarray) else 0):
            shape = (*value.shape[:axis], 2**50, *value.shape[axis + 1 :])
            endless = device.xp.broadcast_to(device.array(value.flat[0]), shape)
            with pytest.raises((ValueError, MemoryError)):
                function(**arguments | {key: endless})
    assert all(np.array_equal(arguments[key].tolist(), good[key]) for key in CHANGED & {*good})
