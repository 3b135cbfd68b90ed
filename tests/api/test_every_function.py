"""What holds for every public function."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.api.calls import CHANGED, NAMES, OUTPUTS, as_lists, call_named, calls, converted, outcome
from tests.devices import spaced

every_function = pytest.mark.parametrize("name", NAMES)


def misaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@every_function
def test_awkward_arrays_give_the_same_result_and_inputs_stay(device, name):
    function, arguments = call_named(name, device)
    expected = outcome(function, converted(arguments, device.array))
    forms = [lambda array, step=step: spaced(device, array, step) for step in (1, 3)]
    if device.name == "cpu":
        forms += [misaligned, lambda array: array.astype(array.dtype.newbyteorder())]
    for form in forms:
        given = converted(arguments, form)
        inputs = [key for key in given.keys() - CHANGED if isinstance(arguments[key], np.ndarray)]
        if device.name == "cpu":
            for key in inputs:
                given[key].flags.writeable = False
        assert outcome(function, given) == expected
        assert all(given[key].tolist() == arguments[key].tolist() for key in inputs)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (name, key)
        for name, (function, _) in calls("cpu").items()
        for key in OUTPUTS & {*inspect.signature(function).parameters}
    ],
)
def test_out_receives_the_result(device, name, key):
    function, arguments = call_named(name, device)
    expected = device.numpy(function(**converted(arguments, device.array)))
    for step in (1, 2):
        out = spaced(device, np.zeros_like(expected), step)
        assert function(**converted(arguments, device.array), **{key: out}) is out
        np.testing.assert_array_equal(device.numpy(out), expected)


@every_function
def test_tensors_give_the_same_result_as_tensors(device, name):
    torch, (function, arguments) = pytest.importorskip("torch"), call_named(name, device)
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")

    def tensors():
        return converted(arguments, lambda array: torch.tensor(array.copy(), device=device.name))

    assert outcome(function, tensors()) == outcome(function, converted(arguments, device.array))
    result = function(**tensors())
    for part in result if isinstance(result, tuple) else [result]:
        assert as_lists(part) is part or (torch.is_tensor(part) and part.device.type == device.name)


@every_function
def test_threads_on_their_own_streams_agree_with_one_call(device, name):
    function, arguments = call_named(name, device)

    def work(_):
        with device.own_stream():
            return outcome(function, converted(arguments, device.array))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {work(0)}
