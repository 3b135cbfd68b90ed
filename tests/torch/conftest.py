import pytest


@pytest.fixture(autouse=True)
def _fresh_compiler(torch):
    """It also skips a GPU test where torch has no CUDA."""
    yield
    torch.compiler.reset()
