"""The code around the GPU peers, with numbakern's CPU kernels standing in for theirs."""

import functools
import importlib.util
import os
import types
from pathlib import Path

import numpy as np
import pytest

import numbakern as nk
from bench import kernels
from bench.cache import cases as cache_cases
from bench.cache import ops
from bench.cache.state import Library
from bench.harness.case import WrongResultError
from bench.harness.setting import Setting
from bench.linear import reference
from bench.peers import fbgemm, flashinfer, ggml
from bench.sampling import cases as sampling_cases
from bench.sampling.jobs import JOBS


def fused(probs, top_k, top_p, *, philox_seed, philox_offset):
    return nk.sampling.top_k_top_p_sampling_from_probs(
        probs, top_k, top_p, seed=philox_seed, offset=philox_offset
    )


def flashinfer_peers(job, fused=fused):
    """Those that pass their check."""
    pytest.importorskip("torch")
    softmax = functools.partial(nk.sampling.softmax, out_dtype="float32")
    package = types.SimpleNamespace(
        __version__="9",
        sampling=types.SimpleNamespace(**vars(nk.sampling) | {"softmax": softmax}),
        cake_sampling=types.SimpleNamespace(top_k_top_p_sampling_from_probs=fused),
    )
    setting = Setting("cpu", None)
    assert setting.torch
    setting.is_gpu = True
    with pytest.MonkeyPatch.context() as patch:
        samplers = [flashinfer.Samplers(package), flashinfer.FusedSampler(package)]
        patch.setattr(flashinfer, "find_samplers", lambda: samplers)
        return list(sampling_cases._checked_peers(setting, JOBS[job]))


@pytest.mark.parametrize("job", [name for name, job in JOBS.items() if job.peer_method])
def test_flashinfer_does_each_job_with_the_samplers_that_can(job):
    settings = JOBS[job].settings
    is_fused = JOBS[job].peer_method == "sample" and settings.get("top_k", 5000) < 5000
    is_ordinary = not (is_fused and "top_p" in settings)
    assert (
        flashinfer_peers(job) == ["FlashInfer 9"] * is_ordinary + ["FlashInfer 9 cake"] * is_fused
    )


def test_a_sampler_that_ignores_its_filter_is_refused():
    with pytest.raises(WrongResultError, match="cake gives a wrong result"):
        flashinfer_peers("top_k=10", lambda probs, k, p, **seeds: fused(probs, 1000, p, **seeds))


def cache_trial(monkeypatch, name, **replaced):
    pytest.importorskip("torch")
    options = "--tables 3 --table-rows 900 --batches 4 --pooling 5 --cached-share 0.6 --bags varied"
    setting = Setting("cpu", kernels._parse([*options.split(), "--cases", name]))
    peer = Library("FBGEMM 9", types.SimpleNamespace(**vars(nk.cache) | replaced), setting.to_torch)
    monkeypatch.setattr(ops, "peer_libraries", lambda _: [peer])
    (case,) = cache_cases.cases(setting)
    return case.trials[0]


@pytest.mark.parametrize("name", [*ops.CASES, "serve all hits"])
def test_fbgemm_gets_as_many_calls_as_we_do(monkeypatch, name):
    trial = cache_trial(monkeypatch, name)
    trial.check()
    for call in trial.peers["FBGEMM 9"]:
        call()
    assert len(trial.peers["FBGEMM 9"]) == len(trial.ours)


@pytest.mark.parametrize(
    ("name", "op", "wrong"),
    [
        ("linearize", "linearize_cache_indices", lambda cumsum, indices, offsets: indices),
        ("lru uniform", "lru_cache_populate_byte", lambda *arguments: None),
        ("lfu all hits", "lfu_cache_populate_byte", lambda *arguments: None),
    ],
)
def test_a_wrong_op_is_refused(monkeypatch, name, op, wrong):
    with pytest.raises(WrongResultError, match="FBGEMM 9"):
        cache_trial(monkeypatch, name, **{op: wrong}).check()


@pytest.mark.parametrize("name", ["fbgemm_gpu", "fbgemm_gpu_cpu"])
def test_fbgemm_is_loaded_from_an_unpacked_cuda_wheel(tmp_path, name):
    loaded, library = [], tmp_path / "fbgemm_gpu" / "fbgemm_gpu_tbe_cache.so"
    torch = types.SimpleNamespace(ops=types.SimpleNamespace(load_library=loaded.append, fbgemm=1))
    with pytest.raises(ValueError, match="lacks fbgemm_gpu_tbe_cache"):
        fbgemm.find_cache_ops(torch, library.parent)
    metadata = tmp_path / f"{name}-1.2.dist-info" / "METADATA"
    for file in (library, metadata):
        file.parent.mkdir()
        file.write_text(f"Name: {name}\nVersion: 1.2\n")
    expected = (None, []) if name.endswith("cpu") else (("FBGEMM 1.2", 1), [str(library)])
    assert (fbgemm.find_cache_ops(torch, library.parent), loaded) == expected


def test_a_ggml_graph_computes_every_product():
    """On ggml's CPU backend, from llama-cpp-python or the folder that GGML_LIB names."""
    folder = os.environ.get("GGML_LIB")
    if not folder and not importlib.util.find_spec("llama_cpp"):
        pytest.skip("needs llama-cpp-python or GGML_LIB")
    backend, rng = ggml.find_ggml(folder and Path(folder), 1), np.random.default_rng(0)
    data, x = reference.random_weights("q4_k", 8, 512, rng), rng.standard_normal((3, 512), "f4")
    graph = backend.products(data, reference.ggml_type("q4_k"), x, copies=80, length=80)
    expected = reference.product(x, data, "q4_k")
    assert max(reference.relative_error(graph.read(n), expected) for n in range(80)) < 0.02
