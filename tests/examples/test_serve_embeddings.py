import numpy as np
import pytest
import serve_embeddings

from tests.distributed.ranks import loopback
from tests.runtime.subprocesses import run_python


def test_a_trace_is_replayed_whole(device, tmp_path):
    """Thirty items fit in one set, so only the first request's 30 indices miss."""
    np.savez(tmp_path / "trace.npz", rows=np.arange(305) % 30 * 10**9, other=[1])
    options = (
        "--trace",
        tmp_path / "trace.npz",
        "--batch",
        3,
        "--bag",
        10,
        "--device",
        device.name,
    )
    printed = run_python("examples/serve_embeddings.py", *options)
    assert "11 requests, 305 indices" in printed
    assert f"hit rate: {275 / 305:.1%}, with 30 rows fetched" in printed


def test_made_up_requests():
    printed = run_python("examples/serve_embeddings.py", "--rows", 20_000, "--requests", 20)
    assert "20 requests, 80,000 indices" in printed and "million indices per second" in printed


def test_under_torchrun_ranks_share_the_tables_and_the_trace(torch, tmp_path):
    """Both ranks make the same two requests, so the estimate for two ranks must be exact."""
    request = np.r_[0:10, 10:30:2, 11:30:2], np.arange(0, 31, 10)
    np.save(tmp_path / "trace.npy", np.tile(request[0], 4))
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    example = "examples/serve_embeddings.py --batch 3 --bag 10 --dim 8 --trace"
    printed = run_python(*launch.split(), *example.split(), tmp_path / "trace.npy", **loopback())
    assert "4 requests, 120 indices" in printed and "with 30 rows fetched" in printed
    sent = serve_embeddings.bytes_among(2, request, rows=30, tables=1, dim=8)
    assert f"sent between 2 ranks: {sent:,.0f} bytes" in printed
    assert "estimate for 64 ranks" in printed


def test_every_rank_makes_as_many_requests_of_a_trace():
    shares = [list(serve_embeddings.replayed(np.arange(7), 1, 2, rank, 3)) for rank in range(3)]
    found = [[indices.tolist() for indices, _ in share] for share in shares]
    assert found == [[[0, 1], [6]], [[2, 3], []], [[4, 5], []]]


def test_files_that_are_no_trace_are_refused(tmp_path):
    (tmp_path / "text.npy").write_text("1 2 3")
    np.save(tmp_path / "floats.npy", [0.5])
    with pytest.raises(ValueError, match=r"is not a \.npy file"):
        serve_embeddings.read_trace(tmp_path / "text.npy")
    with pytest.raises(ValueError, match="holds float64"):
        serve_embeddings.read_trace(tmp_path / "floats.npy")
