import numpy as np
import pytest
import serve_embeddings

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


def test_files_that_are_no_trace_are_refused(tmp_path):
    (tmp_path / "text.npy").write_text("1 2 3")
    np.save(tmp_path / "floats.npy", [0.5])
    with pytest.raises(ValueError, match=r"is not a \.npy file"):
        serve_embeddings.read_trace(tmp_path / "text.npy")
    with pytest.raises(ValueError, match="holds float64"):
        serve_embeddings.read_trace(tmp_path / "floats.npy")
