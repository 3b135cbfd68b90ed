"""Host memory that an object keeps using after the call that passed it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from numbakern.runtime.host.arrays import address_of, is_torch


def owners_of(array: np.ndarray) -> Iterator[Any]:
    """The array, what it is a view of, and so on. The last one owns the memory."""
    owner: Any = array
    while owner is not None:
        yield owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


class Borrowed:
    """An array that follows its memory: torch moves and frees a tensor's in `share_memory_`."""

    def __init__(self, array: np.ndarray) -> None:
        *_, owner = owners_of(array)
        #: torch's storage, if the memory is a tensor's.
        self.storage = owner.untyped_storage() if is_torch(owner) else None
        self._view = array, 0 if self.storage is None else self.storage.data_ptr()

    @property
    def array(self) -> np.ndarray:
        old, start = self._view
        if self.storage is None or self.storage.data_ptr() == start or not old.size:
            return old
        torch = sys.modules["torch"]
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.storage).numpy()
        new = np.ndarray(old.shape, old.dtype, whole, address_of(old) - start, old.strides)
        new.flags.writeable = old.flags.writeable
        self._view = new, address_of(whole)
        return new
