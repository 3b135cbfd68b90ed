"""Building, indexing and moving stacks of experts."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.linear.matrix import row_range, stack_of
from tests.linear import reference


def random_stack(qtype, experts, rows, columns, seed=0):
    data = reference.random_weights(qtype, experts * rows, columns, np.random.default_rng(seed))
    weights = reference.decode(data, qtype).reshape(experts, rows, columns)
    return data.reshape(experts, rows, -1), weights


@given(experts=st.integers(1, 5), rows=st.integers(1, 20), part=st.slices(5), used=st.booleans())
def test_a_stack_and_its_slices_lose_nothing(device, experts, rows, part, used):
    data, weights = random_stack("q5_0", experts, rows, 96)
    stack = nk.QuantizedExperts(device.array(data), "Q5_0")
    assert (stack.shape, stack.qtype, stack.nbytes) == (weights.shape, "q5_0", data.nbytes)
    if used:
        np.testing.assert_array_equal(device.numpy(nk.dequantize(stack[-1])), weights[-1])
    assert (stack[part].shape, stack[part].nbytes) == (weights[part].shape, data[part].nbytes)
    np.testing.assert_array_equal(device.numpy(stack[part].to_ggml()), data[part])
    np.testing.assert_array_equal(stack[part].to("cpu").to_ggml(), data[part])
    np.testing.assert_array_equal(device.numpy(nk.dequantize(stack[part])), weights[part])
    assert tuple(stack[part]) == tuple(stack)[part]


def test_a_stack_is_a_sequence_of_matrices(device):
    data, weights = random_stack("q8_0", 3, 5, 64)
    stack = nk.QuantizedExperts(data[::-1, ::-1], "q8_0").to(device.name)
    assert len(stack) == 3 and stack[np.int64(2)] is stack[-1] and stack.to(device.name) is stack
    assert repr(stack).startswith("QuantizedExperts(shape=(3, 5, 64), qtype='q8_0', device='c")
    for matrix, expected in zip(reversed(stack), weights[:, ::-1], strict=True):
        assert isinstance(matrix, nk.QuantizedMatrix) and matrix.device == stack.device
        np.testing.assert_array_equal(device.numpy(nk.dequantize(matrix, [4])), expected[4:])
    for copied in (copy.deepcopy(stack), pickle.loads(pickle.dumps(stack))):
        np.testing.assert_array_equal(device.numpy(copied.to_ggml()), data[::-1, ::-1])
    assert copy.copy(stack[1]).shape == (5, 64)
    with pytest.raises(IndexError, match="is 3; expected one of 3 experts"):
        stack[3]
    with pytest.raises(TypeError, match="expected an expert's number or a slice"):
        stack[0, 1]
    with pytest.raises(TypeError, match="expected one of its matrices"):
        nk.dequantize(stack, [0])
    with pytest.raises(ValueError, match="expected a 3-D array"):
        nk.QuantizedExperts(data[0], "q8_0")


def test_each_experts_bytes_go_as_soon_as_they_are_repacked(device):
    data, weights = random_stack("q8_0", 4, 5, 64)
    lent = []

    def lend():
        for matrix in data:
            lent.append(weakref.ref(own := matrix.copy()))
            yield own

    stack = stack_of(lend(), weights.shape, "q8_0", device.name)
    np.testing.assert_array_equal(device.numpy(nk.dequantize(stack[2])), weights[2])
    gc.collect()
    on_cpu = device.name == "cpu"
    assert [alive() is not None for alive in lent] == [on_cpu, on_cpu, False, on_cpu]
    np.testing.assert_array_equal(device.numpy(stack.to_ggml()), data)
    np.testing.assert_array_equal(device.numpy(nk.dequantize(stack)), weights)
    assert not any(alive() for alive in lent)


def test_a_range_of_rows_is_a_matrix(device):
    data, weights = random_stack("q8_0", 2, 70, 64)
    w = nk.QuantizedExperts(device.array(data), "q8_0")[1]
    part = row_range(w, 32, 21)
    np.testing.assert_array_equal(device.numpy(part.to_ggml()), data[1, 32:53])
    np.testing.assert_array_equal(device.numpy(nk.dequantize(part)), weights[1, 32:53])
    for first, count in ((8, 8), (64, 7), (-16, 16)):
        with pytest.raises(ValueError, match="expected some of 70, from a multiple of 16"):
            row_range(w, first, count)
