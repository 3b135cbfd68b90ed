import pytest


@pytest.fixture
def torch(request):
    """torch, which must support the GPU if the test uses one."""
    torch = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return torch
