"""Which form of the SIMD layer this process uses."""

import os
import platform

import llvmlite.binding
import numba

from numbakern.runtime import numba_compat

_AVX2 = {"avx2", "fma", "f16c"}
#: Each form with the instructions that it needs, best first.
_FORMS: dict[str, set[str]] = {
    "avx512-vnni": _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"},
    "avx2": _AVX2,
    "portable": set(),
}

_features = numba_compat.cpu_features()


def _choose_form() -> str:
    present = {item[1:] for item in _features.split(",") if item.startswith("+")}
    usable = [form for form, needed in _FORMS.items() if needed <= present]
    chosen = os.environ.get("NUMBAKERN_SIMD") or usable[0]
    if chosen not in usable:
        raise ValueError(f"NUMBAKERN_SIMD is {chosen!r}; expected one of {usable} on this CPU")
    return chosen


SIMD_FORM = _choose_form()
VNNI, X86 = SIMD_FORM == "avx512-vnni", SIMD_FORM != "portable"
#: Whether `fma` is certain to round only once.
FUSES = X86 or platform.machine().lower() in ("arm64", "aarch64")
#: 32-bit lanes in a vector.
LANES = 16 if VNNI else 8
#: LLVM's name for the processor, such as "znver5".
PROCESSOR = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
#: Everything about the processor that compiled code depends on.
TARGET = f"{SIMD_FORM} {PROCESSOR} {_features}"
