import contextlib
import os
import pickle
import re
import struct
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbakern as nk
from numbakern.linear import QuantizedExperts
from tests.linear import reference
from tests.linear.reference import random_weights
from tests.runtime.subprocesses import run_code

#: Those that the `gguf` package can write.
QTYPES = [qtype for qtype in reference.QTYPES if qtype not in ("q2_0", "f8_e4m3")]
RNG = np.random.default_rng(0)
MATRICES = {qtype: random_weights(qtype, 6, 256, RNG) for qtype in QTYPES}
NORM = RNG.standard_normal(7).astype(np.float32)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(3)
    writer.add_array("words", ["a", "é"])
    writer.add_array("scores", [0.5, -2.0])
    for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64", "bool"):
        getattr(writer, f"add_{kind}")(kind, -7 if kind.startswith(("int", "float")) else True)
    for qtype, data in MATRICES.items():
        writer.add_tensor(qtype, data, raw_dtype=reference.ggml_type(qtype))
    writer.add_tensor(
        "experts", MATRICES["q4_k"].reshape(2, 3, -1), raw_dtype=reference.ggml_type("q4_k")
    )
    writer.add_tensor("packed_vector", MATRICES["q8_0"][0], raw_dtype=reference.ggml_type("q8_0"))
    writer.add_tensor(
        "no_kernel", np.zeros((1, 292), np.uint8), raw_dtype=reference.ggml_type("q8_k")
    )
    writer.add_tensor("norm", NORM)
    finish(writer)
    return path


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "model.gguf")


def test_every_kind_of_tensor_loads(device, path):
    model = nk.load_gguf(path, device=device.name)
    assert model.metadata["llama.block_count"] == 3 and model.metadata["words"] == ["a", "é"]
    assert len(model) == len(QTYPES) + 4 and model["q4_k"] is model["q4_k"]
    for qtype, data in MATRICES.items():
        np.testing.assert_array_equal(
            device.numpy(nk.dequantize(model[qtype])), reference.decode(data, qtype)
        )
    np.testing.assert_array_equal(device.numpy(model["norm"]), NORM)
    np.testing.assert_array_equal(
        device.numpy(model["packed_vector"]), reference.decode(MATRICES["q8_0"], "q8_0")[0]
    )
    assert isinstance(model["experts"], QuantizedExperts)
    assert [expert.shape for expert in model["experts"]] == [(3, 256)] * 2
    np.testing.assert_array_equal(device.numpy(model["experts"][1].to_ggml()), MATRICES["q4_k"][3:])


def write_tensors(path, tensors, qtype=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=qtype and reference.ggml_type(qtype))
    finish(writer)
    return path


def test_tensors_that_are_not_weights_load_as_arrays(device, tmp_path):
    rng, arrays = np.random.default_rng(0), {}
    for dtype in ("int8", "int16", "int32", "int64", "float64", "float32", "float16"):
        shapes = [(5,), (3, 2, 1, 4), (1, 2, 3, 32), (6, 4, 1, 2, 2), (0,), (0, 10**6), (3, 0, 32)]
        for shape in shapes + ([] if dtype in ("float32", "float16") else [(3, 32), (2, 3, 5)]):
            arrays[f"{dtype} {shape}"] = rng.uniform(-100, 100, shape).astype(dtype)
    model = nk.load_gguf(write_tensors(tmp_path / "model.gguf", arrays), device.name)
    assert list(model) == list(arrays)
    for name, found in model.items():
        np.testing.assert_array_equal(device.numpy(found), arrays[name], strict=True)


def test_bfloat16_arrays_keep_their_dtype(tmp_path):
    values = np.arange(24).reshape(2, 3, 2, 2).astype(ml_dtypes.bfloat16)
    path = write_tensors(tmp_path / "model.gguf", {"stem": values.view(np.uint8)}, "bf16")
    np.testing.assert_array_equal(nk.load_gguf(path)["stem"], values, strict=True)


def test_quantized_tensors_of_other_shapes(device, tmp_path):
    data = MATRICES["q4_k"]
    tensors = {"deep": data.reshape(2, 3, 1, -1), "padded": data.reshape(1, 2, 3, -1)}
    path = write_tensors(tmp_path / "model.gguf", tensors | {"empty": data[:0]}, "q4_k")
    model, values = nk.load_gguf(path, device.name), reference.decode(data, "q4_k")
    for name, expected in {"deep": values.reshape(2, 3, 1, -1), "empty": values[:0]}.items():
        np.testing.assert_array_equal(device.numpy(model[name]), expected, strict=True)
    np.testing.assert_array_equal(device.numpy(model["padded"][1].to_ggml()), data[3:])


def test_an_array_does_not_change_with_the_file(path):
    norm = nk.load_gguf(path)["norm"]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(norm, NORM)


def test_metadata_is_what_the_gguf_package_reads(path):
    fields = gguf.GGUFReader(path).fields.items()
    expected = {key: field.contents() for key, field in fields if not key.startswith("GGUF.")}
    assert nk.load_gguf(path).metadata == expected and expected["int8"] == -7


def overwrite(path, after, skip, code, *values):
    """Change the bytes that lie `skip` past the string `after`."""
    whole, name = bytearray(path.read_bytes()), struct.pack("<Q", len(after)) + after.encode()
    struct.pack_into(f"<{code}", whole, whole.index(name) + len(name) + skip, *values)
    path.write_bytes(whole)


def test_a_type_too_new_to_have_a_name_fails_alone(path):
    overwrite(path, "no_kernel", 20, "I", 999)
    model = nk.load_gguf(path)
    with pytest.raises(ValueError, match=r"'no_kernel'.*999, which has no kernel"):
        model["no_kernel"]
    np.testing.assert_array_equal(model["norm"], NORM)


UNSUPPORTED = {
    member.value: member.name
    for member in gguf.GGMLQuantizationType
    if member.name.lower() not in (*QTYPES, "i8", "i16", "i32", "i64", "f64")
} | {31: "Q4_0_4_4"}


@pytest.mark.parametrize(("ggml_id", "name"), UNSUPPORTED.items())
def test_every_type_without_a_kernel_is_named(path, ggml_id, name):
    overwrite(path, "f32", 20, "I", ggml_id)
    model = nk.load_gguf(path)
    with pytest.raises(ValueError, match=f"'f32'.* {name}, which has no kernel"):
        model["f32"]
    np.testing.assert_array_equal(model["norm"], NORM)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("words", 8, "Q", 2**60), "truncated or damaged.*array of"),
        (("scores", 8, "Q", 2**63), "truncated or damaged"),
        (("words", 0, "I", 77), "unknown type 77"),
        (("words", 4, "IQ" * 9, *(9, 1) * 9), "over 8 deep"),
        (("q4_k", 0, "I", 2**31), "'q4_k' has 2147483648 dimensions"),
        (("q4_k", 4, "Q", 257), "'q4_k' has rows of 257"),
        (("q4_k", 12, "Q", 2**62), "truncated or damaged.*'q4_k'"),
        (("experts", 4, "QQQ", 0, 0, 2**40), "truncated or damaged.*'experts'"),
        (("q4_k", -4, "4s", b"q5_k"), "'q5_k' twice"),
        (("f16", 24, "Q", 6146), "'f16' has the misaligned offset 6146; expected a multiple of 32"),
        (("f16", 24, "Q", 6112), "'f16' starts at .* overlaps 'f32'"),
        (("norm", 16, "Q", 0), "'norm' starts at .* overlaps 'f32'"),
        (("f32", 12, "Q", 7), "'f16' starts at .* overlaps 'f32'"),
    ],
)
def test_a_damaged_header_is_refused(path, change, cause):
    overwrite(path, *change)
    with pytest.raises(ValueError, match=cause):
        nk.load_gguf(path)


@settings(max_examples=300)
@given(damage=st.dictionaries(st.integers(0, 1500), st.integers(0, 255), max_size=4))
def test_any_damage_gives_tensors_or_a_value_error(tmp_path_factory, damage):
    path = write_model(tmp_path_factory.mktemp("damaged") / "model.gguf")
    whole = bytearray(path.read_bytes())
    for at, byte in damage.items():
        whole[at] = byte
    path.write_bytes(whole)
    try:
        model = nk.load_gguf(path)
    except ValueError as error:
        assert str(path) in str(error)
        return
    for name in model:
        with contextlib.suppress(ValueError):
            assert model[name].nbytes < len(whole)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_is_read_when_used_and_then_held_once(tmp_path):
    path, writer = tmp_path / "large.gguf", gguf.GGUFWriter(tmp_path / "large.gguf", "llama")
    writer.add_tensor("ones", np.ones((4096, 4096), np.float32))
    finish(writer)

    def mapped_bytes():
        pattern = rf"{re.escape(str(path))}\n.*?Rss:\s+(\d+) kB"
        return 1024 * int(re.search(pattern, Path("/proc/self/smaps").read_text(), re.S)[1])

    model = nk.load_gguf(path)
    w = model["ones"]
    assert mapped_bytes() < 0.15 * w.nbytes
    assert (nk.quantized_linear(np.ones(4096, np.float32), w) == 4096).all()
    assert mapped_bytes() < 0.15 * w.nbytes
    model = nk.load_gguf(path)
    model.read("ones").to_ggml()
    assert mapped_bytes() < 0.15 * w.nbytes


def test_a_type_without_a_kernel_fails_alone(path):
    model = nk.load_gguf(path)
    assert "no_kernel" in model
    with pytest.raises(ValueError, match=r"'no_kernel'.*Q8_K"):
        model["no_kernel"]
    with pytest.raises(KeyError):
        model["absent"]


def test_loading_every_tensor_shows_progress_on_a_terminal(path, terminal):
    overwrite(path, "no_kernel", 20, "I", reference.ggml_type("iq2_xxs"))
    model = nk.load_gguf(path)
    assert all(value is model[name] for name, value in zip(model, model.values(), strict=True))
    assert "Loading:" in terminal.getvalue() and "Loading experts:" in terminal.getvalue()


def test_any_part_of_a_split_file_loads_them_all(tmp_path):
    write_model(tmp_path / "model.gguf", split_max_tensors=len(QTYPES) // 2)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        model = nk.load_gguf(part)
        assert len(model) == len(QTYPES) + 4 and model.metadata["llama.block_count"] == 3
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00003"):
        nk.load_gguf(parts[0])


def write_parts(folder, names="abcdef", per_part=2):
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "m.gguf", dict.fromkeys(names, NORM), split_max_tensors=per_part)
    return sorted(folder.iterdir())


def test_parts_may_be_named_in_capitals(tmp_path):
    parts = [part.rename(part.with_suffix(".GGUF")) for part in write_parts(tmp_path)]
    assert list(nk.load_gguf(parts[1])) == list("abcdef")


@pytest.mark.parametrize(
    ("names", "per_part", "number", "cause"),
    [
        ("abcdef", 2, 2, "is not part 2 of 3.*split.no is 2; expected 1"),
        ("uvwxyz", 3, 1, "is not part 2 of 3.*split.count is 2; expected 3"),
        ("uv", 0, 0, "is not part 2 of 3.*split.count is None; expected 3"),
        ("vwxyz", 2, 1, "is not part 2 of 3.*split.tensors.count is 5; expected 6"),
        ("cdabef", 2, 1, "does not go with .*00001-of-00003.*'a' twice"),
    ],
)
def test_a_wrong_part_is_refused_by_name(tmp_path, names, per_part, number, cause):
    parts = write_parts(tmp_path / "ours")
    write_parts(tmp_path / "other", names, per_part)[number].replace(parts[1])
    with pytest.raises(ValueError, match=f"00002-of-00003.gguf {cause}"):
        nk.load_gguf(parts[0])


def test_parts_that_lack_a_tensor_are_refused(tmp_path):
    parts = write_parts(tmp_path / "ours", "abcdefg", 3)
    for part in parts:
        overwrite(part, "split.tensors.count", 4, "i", 8)
    with pytest.raises(ValueError, match=r"1 in m-00003-of-00003\.gguf; expected 8"):
        nk.load_gguf(parts[0])


@pytest.mark.parametrize("name", ["m.gguf", "m-00001-of-00002.gguf", "m-00004-of-00003.gguf"])
def test_a_misnamed_part_is_refused(tmp_path, name):
    renamed = write_parts(tmp_path)[0].rename(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} is one of 3 parts"):
        nk.load_gguf(renamed)


def test_a_model_pickles_as_its_path_and_device(device, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    model = nk.load_gguf(path.name, device.name)
    w, pickled = model["f32"], pickle.dumps(model)
    monkeypatch.chdir(path.parent.parent)
    copy = pickle.loads(pickled)
    assert len(pickled) < w.nbytes and copy.metadata == model.metadata
    assert copy["f32"].device == w.device
    np.testing.assert_array_equal(device.numpy(copy["f32"].to_ggml()), MATRICES["f32"])


@pytest.mark.parametrize("keeps_size", [False, True])
def test_a_pickle_refuses_a_part_that_has_changed(tmp_path, keeps_size):
    parts = write_parts(tmp_path)
    pickled, before = pickle.dumps(nk.load_gguf(parts[1])), parts[2].stat()
    assert list(pickle.loads(pickled)) == list("abcdef")
    parts[2].write_bytes(parts[2].read_bytes()[:-8] + bytes(8 if keeps_size else 40))
    os.utime(parts[2], ns=(before.st_atime_ns, before.st_mtime_ns + keeps_size * 10**9))
    with pytest.raises(ValueError, match=r"00003-of-00003\.gguf has changed"):
        pickle.loads(pickled)


def test_a_file_cut_anywhere_is_called_truncated(path):
    whole = path.read_bytes()
    for size in [*range(0, 700, 7), len(whole) // 2, len(whole) - 10]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            nk.load_gguf(path)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x09\0\0\0", "version 9"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 16, "damaged"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, start, cause):
    path.write_bytes(start + path.read_bytes()[len(start) :])
    with pytest.raises(ValueError, match=cause):
        nk.load_gguf(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
def test_absurd_sizes_anywhere_fit_a_memory_and_time_cap(path):
    """Every place in the header in turn claims a huge count, with 256 MB and a second to spare."""
    header = int(gguf.GGUFReader(path).data_offset)
    printed = run_code(f"""
        import mmap, pathlib, resource, signal, numbakern as nk

        path, refused = pathlib.Path({str(path)!r}), 0
        whole = path.read_bytes()
        nk.load_gguf(path)["q4_k"]
        mapped = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28,) * 2)
        for at in range({header}):
            for claim in (2**28, 2**40, 2**63, 2**64 - 1):
                path.write_bytes(whole[:at] + claim.to_bytes(8, "little") + whole[at + 8 :])
                signal.setitimer(signal.ITIMER_PROF, 1)
                try:
                    model = nk.load_gguf(path)
                    [model[name] for name in model if name in ("q4_k", "experts", "norm")]
                except ValueError:
                    refused += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(refused)
    """)
    assert int(printed) > 2 * header
