import importlib.util
import os

import hypothesis
import pytest

from tests.devices import Cpu, Cuda, why_no_gpu

# A first call compiles, so there is no deadline. The same examples are drawn on every run.
hypothesis.settings.register_profile(
    "numbakern",
    deadline=None,
    derandomize=True,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("numbakern")
hypothesis.settings.register_profile("brief", hypothesis.settings.default, max_examples=3)
# For long runs: ``pytest --hypothesis-profile=fresh`` draws other examples every time.
hypothesis.settings.register_profile(
    "fresh", hypothesis.settings.default, derandomize=False, max_examples=400, print_blob=True
)


@pytest.fixture(scope="session")
def cuda():
    if reason := why_no_gpu():
        if os.environ.get("NUMBAKERN_REQUIRE_GPU"):
            pytest.fail(reason)
        pytest.skip(reason)
    return Cuda()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return Cpu() if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture
def torch(request):
    """torch, which must support the GPU if the test uses one."""
    torch = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return torch


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "cuda" in item.fixturenames or parameters.get("device") == "cuda":
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("compiles_cuda") and not importlib.util.find_spec("numba_cuda"):
            item.add_marker(pytest.mark.skip(reason="needs numba-cuda"))
