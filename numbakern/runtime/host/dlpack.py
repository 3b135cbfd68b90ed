"""Host arrays that arrive through DLPack, of which NumPy refuses bfloat16."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakern.runtime.dtypes import BFLOAT16

#: DLPack's device types: plain and pinned; plain and managed.
ON_HOST, ON_GPU = (1, 3), (2, 13)
_UINT, _BFLOAT = 1, 4
#: Where each kind of capsule's struct has its tensor's type code, and then its bits.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_host_dlpack(value: Any) -> np.ndarray:
    relabelled = []

    def export(**options: Any) -> Any:
        """The struct is the consumer's, which may relabel it."""
        capsule = value.__dlpack__(**options)
        name = _name_of(capsule)
        kind = (ctypes.c_uint8 * 2).from_address(_pointer_in(capsule, name) + _TYPE_OFFSETS[name])
        if tuple(kind) == (_BFLOAT, 16):
            kind[0] = _UINT
            relabelled.append(True)
        return capsule

    source: Any = SimpleNamespace(__dlpack__=export, __dlpack_device__=value.__dlpack_device__)
    array = np.from_dlpack(source)
    return array.view(BFLOAT16) if relabelled else array
