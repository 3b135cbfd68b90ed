"""What to tell someone whose CUDA install cannot run a GPU call."""

import contextlib
from collections.abc import Iterator

OLDEST_CAPABILITY = (7, 5)


class CudaUnavailableError(RuntimeError):
    """A call needs a GPU, and the driver, CuPy or numba-cuda is missing or broken."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn a failure to load part of the CUDA stack into advice.

    Those libraries raise errors of many unrelated classes, so none is singled out.
    """
    try:
        yield
    except CudaUnavailableError:
        raise
    except Exception as error:
        raise CudaUnavailableError(
            f"numbakern cannot use the GPU ({type(error).__name__}: {error}). It needs an NVIDIA "
            "driver, numba-cuda and CuPy. Install numbakern with the extra for the CUDA version "
            'that nvidia-smi shows: in its checkout, pip install ".[cu13]" or ".[cu12]".'
        ) from error
