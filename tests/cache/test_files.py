"""Table files: what goes in comes out, old files open, and bad ones are refused by name."""

import copy
import io
import os
import pickle
import struct
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

import numbakern as nk
from numbakern.cache import files
from numbakern.runtime.host import progress
from tests.cache.caches import numbered_table
from tests.cache.reference import ROW_TYPES, decode, pool
from tests.runtime.subprocesses import ROOT, run_code
from tests.test_docs import blocks_of, run

#: Written by the first release that had table files. It must never be written again.
VERSION_1 = Path(__file__).with_name("tables-v1.gguf")
VERSION_1_TABLES = {
    "fp32": ("fp32", [[1.5, -2, 3], [4, 5, 6.25]]),
    "fp16, padded": ("fp16", [[0.5, -1], [65504, 2**-24]]),
    "int8": ("int8", [[-1, -0.5, 0, 126.5]]),
    "int4": ("int4", [[-0.5, 0, 0.5, 6.5]]),
    "größe/int2": ("int2", [[-1, -0.5, 0, 0.5]]),
    "no rows": ("int8", []),
    "fp8": ("fp8", [[1, -2, 2**-9, 480]]),
    "int8_f32": ("int8_f32", [[-1, -0.5, 0, 126.5]]),
}


@pytest.fixture
def path(tmp_path):
    nk.save_tables(tmp_path / "tables.gguf", {"a": numbered_table(40, 3), "b": numbered_table(9)})
    return tmp_path / "tables.gguf"


def test_a_file_of_version_1_opens():
    tables = nk.load_tables(VERSION_1)
    found = {name: (table.row_type, table.to_float().tolist()) for name, table in tables.items()}
    assert list(found.items()) == list(VERSION_1_TABLES.items())
    assert tables["no rows"].dim == 7


def test_new_files_are_still_of_version_1(tmp_path):
    """If this fails, raise the version, and keep a file of the new one beside the old."""
    nk.save_tables(tmp_path / "again.gguf", nk.load_tables(VERSION_1))
    old, new = (
        file.read_bytes().replace(gguf.GGUFReader(file).fields["general.uuid"].parts[-1].data, b"")
        for file in (VERSION_1, tmp_path / "again.gguf")
    )
    assert old == new


def test_every_kind_of_table_comes_back_and_serves(device, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BYTES_AT_ONCE", 100)
    rng, tables = np.random.default_rng(0), {}
    for number, row_type in enumerate(ROW_TYPES):
        values = rng.standard_normal((50 + number, 30 - number))
        table = nk.EmbeddingTable.from_float(values, row_type, row_alignment=1 + number % 2 * 15)
        tables[row_type] = table
    data = tables["int8"].data
    tables[""] = nk.EmbeddingTable(data[::-1], "int8", 5)
    tables["long" * 100] = nk.EmbeddingTable(np.asfortranarray(data), "int8", 28)
    nk.save_tables(tmp_path / "any name", tables)
    loaded = nk.load_tables(str(tmp_path / "any name"))
    assert list(loaded) == list(tables)
    for table, again in zip(tables.values(), loaded.values(), strict=True):
        assert repr(again) == repr(table) and np.array_equal(again.data, table.data)
        assert isinstance(again.data, np.memmap)
    indices, offsets = rng.integers(0, 50, 6 * len(tables)), np.arange(0, 6 * len(tables) + 1, 3)
    cache = nk.EmbeddingCache(list(loaded.values()), device=device.name)
    pooled = device.numpy(cache.lookup(device.array(indices), device.array(offsets)))
    expected = pool([decode(table) for table in tables.values()], indices, offsets)
    np.testing.assert_allclose(pooled, expected, atol=1e-5)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(run(blocks_of(ROOT / "docs/serving.md")[:1])["tables"]) == ["users", "items"]


def test_no_tables_make_a_file_too(path):
    nk.save_tables(path, {})
    assert nk.load_tables(path) == {}


def test_saving_and_loading_hold_no_table_in_memory(path, monkeypatch):
    monkeypatch.setattr(files, "_BYTES_AT_ONCE", 1 << 16)
    table = nk.EmbeddingTable(np.broadcast_to(np.arange(64, dtype="u1"), (1 << 18, 64)), "int8", 60)
    tracemalloc.start()
    try:
        nk.save_tables(path, {"large": table})
        last_row = nk.load_tables(path)["large"].data[-1].tolist()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert last_row == list(range(64)) and peak < table.data.size / 8


def test_a_table_may_lie_beyond_32_bit_offsets(path):
    """The first table is made 2**32 rows longer, as a hole that takes no disk."""
    whole, added = path.read_bytes(), 2**32 * 16
    header = whole[:4096].replace(struct.pack("<QQ", 16, 40), struct.pack("<QQ", 16, 40 + 2**32))
    header = header.replace(struct.pack("<IQ", 24, 4096), struct.pack("<IQ", 24, 4096 + added))
    with path.open("wb") as file:
        file.write(header + whole[4096:8192])
        file.seek(added, os.SEEK_CUR)
        file.write(whole[8192:])
    tables = nk.load_tables(path)
    assert tables["a"].rows == 40 + 2**32 and tables["b"].to_float()[8] == 8


def test_a_terminal_shows_progress(path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    nk.save_tables(path, nk.load_tables(path))
    assert "Saving tables" in terminal.getvalue()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch, error):
    def fail_after_one(pieces, title):
        yield pieces[0]
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(files, "with_progress", fail_after_one)
    with pytest.raises(error):
        nk.save_tables(path, {"c": numbered_table(5), "d": numbered_table(5)})
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_file_can_be_saved_over_while_its_tables_are_in_use(path):
    old = nk.load_tables(path)
    nk.save_tables(path, {"new": numbered_table(2), "b": old["a"]})
    assert old["b"].to_float()[8] == 8 and nk.load_tables(path)["b"].to_float()[39, 2] == 39


def test_updates_reach_the_file_only_if_it_is_writable(path):
    with pytest.raises(ValueError, match="read-only"):
        nk.EmbeddingCache([nk.load_tables(path)["b"]]).update(0, [3], np.float32([[-7]]))
    table = nk.load_tables(path, writable=True)["b"]
    cache, pickled = nk.EmbeddingCache([table]), pickle.dumps(table)
    twin = copy.deepcopy(cache)
    assert twin.lookup([3], [0, 1]) == 3
    cache.update(0, [3], np.float32([[-7]]))
    assert twin.lookup([3], [0, 1]) == nk.load_tables(path)["b"].to_float()[3] == -7
    nk.EmbeddingCache([pickle.loads(pickled)]).update(0, [4], np.float32([[-8]]))
    assert table.to_float()[4] == -8


def test_a_cache_reaches_another_process_as_a_path_and_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nk.save_tables("tables.gguf", {"a": numbered_table(100_000), "b": numbered_table(9)})
    tables = list(nk.load_tables("tables.gguf").values())
    pickled = pickle.dumps(nk.EmbeddingCache(tables, feature_table_map=[1, 0], on_bad_input="skip"))
    assert len(pickled) < 1000 and pickled.count(b"tables.gguf") == 1
    printed = run_code(f"""
        import pickle
        print(pickle.loads({pickled!r}).lookup([8, 9, 99_999], [0, 2, 3]).tolist())
    """)
    assert printed == "[[8.0, 99999.0]]"


def test_a_pickle_refuses_a_file_that_was_replaced(path):
    table = nk.load_tables(path)["b"]
    nk.save_tables(path, {"a": numbered_table(40, 3), "b": numbered_table(9)})
    with pytest.raises(ValueError, match=r"tables\.gguf has been replaced"):
        pickle.loads(pickle.dumps(table))


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for size in (*range(0, 700, 7), 4095, 4096, 4200, 8192, 8300, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"tables\.gguf .*truncated"):
            nk.load_tables(path)


def test_a_damaged_header_is_refused_by_name_or_leaves_the_rows_in_place(path):
    """A flipped bit turns a string into an array, say, with a count that no file could hold."""
    whole, refused = path.read_bytes(), 0
    rows = [table.data.tobytes() for table in nk.load_tables(path).values()]
    header_size = len(whole[:4096].rstrip(b"\0")) + 6
    for at in range(header_size):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            tables = nk.load_tables(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            for table, expected in zip(tables.values(), rows, strict=True):
                assert table.data[0, :4].tobytes() == expected[:4]
                assert table.data.tobytes()[: len(expected)] == expected[: table.data.size]
    assert refused > 0.85 * header_size


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"version\4\0\0\0\1", b"version\4\0\0\0\2", "version 2 of the format; expected 1"),
        (b"fp32", b"fp64", "in table 'a', row_type is 'fp64'"),
        (b"dim\4\0\0\0\3", b"dim\4\0\0\0\5", "in table 'a', data has rows of 16 bytes"),
        (b"\1\0\0\0\0\0\0\0b", b"\1\0\0\0\0\0\0\0a", "table 'a' twice"),
    ],
)
def test_a_header_that_makes_no_sense_is_explained(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=rf"tables\.gguf .*{message}"):
        nk.load_tables(path)


def test_foreign_files_are_refused(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros((9, 16), np.uint8))
    with pytest.raises(ValueError, match=r"rows\.npy is not a table file: it starts with .*NUMPY"):
        nk.load_tables(tmp_path / "rows.npy")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ValueError, match=r"model\.gguf is not a table file, but another kind"):
        nk.load_tables(tmp_path / "model.gguf")
    with pytest.raises(FileNotFoundError, match="absent"):
        nk.load_tables(tmp_path / "absent", writable=True)


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    table = numbered_table(2)
    for tables in ([table], {0: table}, {"a": table.data}):
        with pytest.raises(TypeError, match="expected a mapping from names to EmbeddingTable"):
            nk.save_tables(tmp_path / "new", tables)
    with pytest.raises(TypeError, match="path is of type dict"):
        nk.save_tables({"a": table}, tmp_path / "new")
    with pytest.raises(TypeError, match="path is of type int"):
        nk.load_tables(0)
    assert not os.listdir(tmp_path)
