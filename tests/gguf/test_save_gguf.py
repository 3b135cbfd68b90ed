import json
import pickle
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.gguf import load_importance, save_gguf, writing
from numbakern.linear import QuantizedExperts
from tests.gguf.test_load_gguf import NORM, overwrite, write_model, write_parts, write_tensors
from tests.linear.reference import QTYPES, random_weights


def test_a_loaded_model_is_saved_byte_for_byte(device, tmp_path):
    path, copy = write_model(tmp_path / "model.gguf"), tmp_path / "copy.gguf"
    model = nk.load_gguf(path, device.name)
    save_gguf(copy, model, model.metadata)
    assert copy.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("alignment", [{}, {"general.alignment": np.int64(256)}])
def test_every_kind_of_tensor_comes_back(device, tmp_path, monkeypatch, streams, alignment):
    monkeypatch.setattr(writing, "PIECE_BYTES", 1000)
    rng, path = np.random.default_rng(0), tmp_path / "model.gguf"
    data = {qtype: random_weights(qtype, 6, 256, rng) for qtype in QTYPES}
    weights = {qtype: nk.QuantizedMatrix(device.array(data[qtype]), qtype) for qtype in QTYPES}
    weights["stack"] = QuantizedExperts(device.array(data["q4_k"].reshape(3, 2, -1)), "q4_k")[::-1]
    nk.dequantize(weights["q1_0"])  # so that its bytes come from tiles
    arrays = {"empty": np.ones((0, 3), "f4"), "deep": rng.random((7, 6, 5, 4), np.float32)}
    for dtype in ("i1", "i2", "i4", "i8", "f2", "f8", ml_dtypes.bfloat16):
        arrays[str(np.dtype(dtype))] = rng.uniform(-99, 99, 701).astype(dtype)
    tensors = weights | {name: device.array(array).T for name, array in arrays.items()}
    save_gguf(path, iter(tensors.items()) if streams else tensors, alignment)

    model = nk.load_gguf(path)
    assert list(model) == list(tensors) and model.metadata == alignment
    for name, w in weights.items():
        assert (type(model[name]), model[name].qtype) == (type(w), w.qtype)
        np.testing.assert_array_equal(model[name].to_ggml(), device.numpy(w.to_ggml()))
    for name, array in arrays.items():
        np.testing.assert_array_equal(model[name], array.T, strict=True)


def test_the_gguf_package_reads_our_values_in_llama_cpps_usual_types(tmp_path):
    expected = {
        "count": (3, "UINT32"), "negative": (-3, "INT32"), "large": (2**40, "INT64"),
        "largest": (2**64 - 1, "UINT64"), "base": (0.5, "FLOAT32"), "huge": (1e300, "FLOAT64"),
        "flag": (True, "BOOL"), "name": ("é", "STRING"), "short": (np.uint16(7), "UINT16"),
        "kinds": ([1, 2], "INT32"), "scores": ([1, 0.5], "FLOAT32"), "words": (["", "a"], "STRING"),
        "bytes": (np.uint8([1, 2]), "UINT8"), "flags": ([True, False], "BOOL"),
    }  # fmt: skip
    tensors = {"swapped": NORM.astype(">f4"), "matrix": np.eye(2, 3, dtype="f2")}
    save_gguf(tmp_path / "m.gguf", tensors, {key: value for key, (value, _) in expected.items()})
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    for key, (value, kind) in expected.items():
        assert reader.fields[key].types[-1].name == kind
        assert reader.fields[key].contents() == np.array(value).tolist()
    for tensor in reader.tensors:
        np.testing.assert_array_equal(tensor.data, tensors[tensor.name])


NUMBERS = st.builds(
    lambda code, values: np.array(values, code),
    st.sampled_from("BbHhIif?Qqd"),
    st.lists(st.integers(0, 127), max_size=3),
)
WORDS = st.lists(st.binary(max_size=3), max_size=3)
SCALARS = NUMBERS.filter(len).map(lambda values: values[0]) | st.binary(max_size=3)


@given(st.lists(SCALARS | st.recursive(NUMBERS | WORDS, st.lists, max_leaves=4), max_size=5))
def test_metadata_keeps_its_types_through_copies(tmp_path_factory, values):
    path, copy = (tmp_path_factory.mktemp("types") / name for name in "ab")
    save_gguf(path, {}, {str(number): value for number, value in enumerate(values)})
    loaded = nk.load_gguf(path).metadata
    assert json.loads(json.dumps(loaded)) == loaded
    save_gguf(copy, {}, {**pickle.loads(pickle.dumps(loaded))})
    assert copy.read_bytes() == path.read_bytes()


def test_a_split_model_becomes_one_file_with_its_changes(tmp_path):
    model = nk.load_gguf(write_parts(tmp_path)[0])
    model["c"][:] = 5
    save_gguf(tmp_path / "whole.gguf", model, model.metadata)
    whole = nk.load_gguf(tmp_path / "whole.gguf")
    assert list(whole) == list("abcdef") and whole.metadata == {"general.architecture": "llama"}
    assert (whole["c"] == 5).all() and (whole["d"] == NORM).all()


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_the_file_being_read_is_replaced_whole_or_not_at_all(tmp_path, error):
    path = write_model(tmp_path / "model.gguf")
    model, before = nk.load_gguf(path), path.read_bytes()
    expected = model.read("q4_k").to_ggml()

    def failing():
        yield "q4_k", model.read("q4_k")
        raise error

    with pytest.raises(error):
        save_gguf(path, failing(), model.metadata)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    save_gguf(path, {"q4_k": model.read("q4_k")}, {})
    for version in (model, nk.load_gguf(path)):
        np.testing.assert_array_equal(version["q4_k"].to_ggml(), expected)
    assert path.stat().st_size < len(before) / 2


def test_a_generator_is_held_one_tensor_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PIECE_BYTES", 1 << 16)
    tracemalloc.start()
    try:
        save_gguf(tmp_path / "m.gguf", ((str(n), np.full(1 << 17, n, "f8")) for n in range(20)), {})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.9 * 2**20
    assert all((found == int(n)).all() for n, found in nk.load_gguf(tmp_path / "m.gguf").items())


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ({"a": np.ones(2, "u1")}, {}, TypeError, r"tensors\['a'\] has dtype uint8"),
        ({"a": "text"}, {}, TypeError, r"tensors\['a'\]"),
        ({"a": np.ones((1,) * 17)}, {}, ValueError, "17 axes"),
        ({1: NORM}, {}, TypeError, "the name 1"),
        ([NORM], {}, TypeError, "expected pairs"),
        (None, {}, TypeError, "tensors is of type NoneType"),
        ([("a", NORM)] * 2, {}, ValueError, "'a' twice"),
        ((("a", NORM),) * 2, {}, ValueError, "'a' twice"),
        ({}, None, TypeError, "metadata is of type NoneType"),
        ({}, {1: 2}, TypeError, "the key 1"),
        ({}, {"a": None}, TypeError, r"metadata\['a'\] has NoneType"),
        ({}, {"a": [1, "b"]}, TypeError, "has int and str"),
        ({}, {"a": np.ones(2, "f2")}, TypeError, "has dtype float16"),
        ({}, {"a": 2**64}, ValueError, "integers of 64 bits"),
        ({}, {"a": [[[[[[[[[1]]]]]]]]]}, ValueError, "over 8 deep"),
        ({}, {"general.alignment": 24}, ValueError, "24; expected a power of two"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_file(tmp_path, tensors, metadata, error, message):
    with pytest.raises(error, match=message):
        save_gguf(tmp_path / "model.gguf", tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_a_tensor_of_unknown_size_is_not_saved_as_nothing(tmp_path):
    overwrite(path := write_model(tmp_path / "model.gguf"), "no_kernel", 20, "I", 999)
    with pytest.raises(ValueError, match="'no_kernel' cannot be saved"):
        save_gguf(path, nk.load_gguf(path), {})


def imatrix(path, **tensors):
    named = {f"w.{name}": np.float32(values) for name, values in tensors.items()}
    return write_tensors(path / "imatrix.gguf", named)


@pytest.mark.parametrize(
    ("sums", "counts", "expected"),
    [
        ([2, 8], [4], [0.5, 2]),
        ([[2, 8]], [[4]], [0.5, 2]),
        ([[2, 8], [0, 0], [3, 0]], [[4], [0], [1]], [[0.5, 2], [1, 1], [3, 0]]),
    ],
)
def test_importance_is_a_mean_or_else_one(tmp_path, sums, counts, expected):
    found = load_importance(imatrix(tmp_path, in_sum2=sums, counts=counts, in_sum=sums))
    assert list(found) == ["w"]
    np.testing.assert_array_equal(found["w"], np.float32(expected), strict=True)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": [1]}, "expected an imatrix"),
        ({"in_sum2": [1]}, "lacks 'w.counts'"),
        ({"counts": [1]}, "lacks 'w.in_sum2'"),
        ({"in_sum2": [1, 2], "counts": [1, 2]}, "2 counts; expected one for each row"),
    ],
)
def test_what_is_no_imatrix_is_refused(tmp_path, tensors, message):
    with pytest.raises(ValueError, match=message):
        load_importance(imatrix(tmp_path, **tensors))
