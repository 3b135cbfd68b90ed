"""What a lookup reads of a file that is not in memory, and who waits for it."""

import mmap
import os
import sys
import threading
import time

import numpy as np
import pytest

import numbakern as nk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fadvise and /proc")
ROWS, DIM, PAGE = 200_000, 33, mmap.PAGESIZE  # some rows cross a page's end
SIZE = ROWS * DIM * 4


def bytes_read():
    with open("/proc/thread-self/io") as counts:
        return int(dict(line.split(": ") for line in counts)["read_bytes"])


@pytest.fixture
def cold_file(tmp_path):
    """Row r is filled with r."""
    with open(tmp_path / "table", "w+b", buffering=0) as file:
        np.arange(ROWS, dtype=np.float32).repeat(DIM).tofile(file)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = bytes_read()
        os.pread(file.fileno(), 1, SIZE // 2)
        if bytes_read() == before:
            pytest.skip("the temporary folder is not on a disk that counts its reads")
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return str(tmp_path / "table")


def by_numpy(path):
    return np.memmap(path).reshape(ROWS, -1)


def by_torch(path):
    torch = pytest.importorskip("torch")
    return torch.from_file(path, size=SIZE, dtype=torch.uint8).reshape(ROWS, -1)


def cache_of(device, data, **options):
    return nk.EmbeddingCache([nk.EmbeddingTable(data, "fp32", DIM)], device=device.name, **options)


def load_kernels(device):
    cache = cache_of(device, np.frombuffer(mmap.mmap(-1, 4 * DIM), np.uint8)[None])
    cache.update(0, [0], cache.lookup([0], [0, 1]))
    cache.warm([[0]])


def pages_of(rows):
    starts = np.asarray(rows) * 4 * DIM
    return len(np.union1d(starts // PAGE, (starts + 4 * DIM - 1) // PAGE))


@pytest.mark.parametrize("mapping", [by_numpy, by_torch])
@pytest.mark.parametrize("call", ["lookup", "pruned", "warm", "update"])
def test_a_miss_reads_only_its_pages(device, cold_file, mapping, call):
    load_kernels(device)
    rows = np.random.default_rng(0).choice(ROWS, 300, replace=False)
    cache = cache_of(
        device, mapping(cold_file), index_remapping=[rows if call == "pruned" else None]
    )
    before = bytes_read()
    if call == "warm":
        cache.warm([rows])
    elif call == "update":
        cache.update(0, rows, rows[:, None].repeat(DIM, 1))
    indices = np.arange(300) if call == "pruned" else rows
    found = cache.lookup(device.array(indices), [0, 300], mode="none")
    assert pages_of(rows) <= (bytes_read() - before) / PAGE < 1.2 * pages_of(rows)
    assert found[:, -1].tolist() == rows.tolist()


def test_the_disk_is_read_before_the_lock_and_many_pages_at_once(device, cold_file):
    """With the lock held here, the other thread can get no further than its reads."""
    import resource

    load_kernels(device)
    cache, rows = cache_of(device, by_numpy(cold_file)), np.arange(0, ROWS, 400)
    counts, is_started = {}, threading.Event()

    def miss():
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        counts["before"] = bytes_read()
        is_started.set()
        counts["sum"] = cache.lookup(device.array(rows), [0, len(rows)])[0, 0].item()
        counts["faults"] = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - faults

    def pages_read():
        with open(f"/proc/self/task/{thread.native_id}/io") as io:
            total = int(dict(line.split(": ") for line in io)["read_bytes"])
        return (total - counts["before"]) // PAGE

    thread = threading.Thread(target=miss)
    with cache._storage.lock:
        thread.start()
        is_started.wait()
        for _ in range(3000):
            if (read := pages_read()) >= pages_of(rows):
                break
            time.sleep(0.01)
    thread.join()
    assert read >= pages_of(rows) and counts["sum"] == rows.sum()
    assert counts["faults"] < len(rows) / 10  # a major fault is a read that nothing had asked for


def test_a_hit_reads_nothing(device, cold_file):
    load_kernels(device)
    data, rows = by_numpy(cold_file), np.arange(0, ROWS, 1000)
    cache = cache_of(device, data)
    cache.warm([rows])
    data.base.base.madvise(mmap.MADV_DONTNEED)
    with open(cold_file, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = bytes_read()
    for count in (200, 3, 50, 200):  # the later calls take a plan
        found = cache.lookup(device.array(rows[:count]), device.array([0, count]))
        assert found[0, 0].item() == rows[:count].sum()
    assert bytes_read() == before
    cache.lookup([500], [0, 1])
    assert bytes_read() > before


@pytest.mark.parametrize("step", [1, -1, 100])
def test_a_served_table_is_still_decoded_in_long_reads(cold_file, step):
    import resource

    table = nk.EmbeddingTable(by_numpy(cold_file)[::step], "fp32", DIM)
    assert nk.EmbeddingCache([table]).lookup([1], [0, 1])[0, 0] == np.arange(ROWS)[::step][1]
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    np.testing.assert_array_equal(table.to_float()[:, 0], np.arange(ROWS)[::step])
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - before < 100
