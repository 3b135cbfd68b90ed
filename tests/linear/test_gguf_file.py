import gguf
import numpy as np
import pytest

import numbakern as nk
from tests.linear import reference
from tests.linear.reference import QTYPES, random_weights

RNG = np.random.default_rng(0)
MATRICES = {qtype: random_weights(qtype, 6, 256, RNG) for qtype in QTYPES}
NORM = RNG.standard_normal(7).astype(np.float32)


def write_model(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(3)
    writer.add_array("words", ["a", "é"])
    for qtype, data in MATRICES.items():
        writer.add_tensor(qtype, data, raw_dtype=reference.ggml_type(qtype))
    writer.add_tensor(
        "experts", MATRICES["q4_k"].reshape(2, 3, -1), raw_dtype=reference.ggml_type("q4_k")
    )
    writer.add_tensor("packed_vector", MATRICES["q8_0"][0], raw_dtype=reference.ggml_type("q8_0"))
    writer.add_tensor(
        "ternary", np.zeros((2, 54), np.uint8), raw_dtype=reference.ggml_type("tq1_0")
    )
    writer.add_tensor("norm", NORM)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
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
    assert [expert.shape for expert in model["experts"]] == [(3, 256)] * 2
    np.testing.assert_array_equal(device.numpy(model["experts"][1].to_ggml()), MATRICES["q4_k"][3:])


def test_a_type_without_a_kernel_fails_alone(path):
    model = nk.load_gguf(path)
    assert "ternary" in model
    with pytest.raises(ValueError, match=r"'ternary'.*TQ1_0"):
        model["ternary"]
    with pytest.raises(KeyError):
        model["absent"]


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
