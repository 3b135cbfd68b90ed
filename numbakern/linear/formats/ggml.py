"""ggml's types: those that have kernels, and the names and sizes of all."""

import numbers
from typing import Any

import numpy as np

from numbakern.linear.formats import Format
from numbakern.linear.formats.blocks_of_32 import IQ4_NL, MXFP4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0
from numbakern.linear.formats.e4m3 import F8_E4M3, NVFP4
from numbakern.linear.formats.floats import BF16, F16, F32
from numbakern.linear.formats.i_quants import IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_XS
from numbakern.linear.formats.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from numbakern.linear.formats.large_grids import IQ1_M, IQ1_S, IQ2_S, IQ2_XS
from numbakern.linear.formats.low_bits import Q1_0, Q2_0, TQ1_0, TQ2_0
from numbakern.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

#: The formats that are arrays of a NumPy dtype.
PLAIN = {F32: FLOAT32, F16: FLOAT16, BF16: BFLOAT16}
QUANTIZED = (
    *(Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL, MXFP4, NVFP4),
    *(Q6_K, Q5_K, Q4_K, Q3_K, Q2_K),
    *(IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S),
    *(Q2_0, TQ2_0, TQ1_0, Q1_0),
)
FORMATS = (*PLAIN, F8_E4M3, *QUANTIZED)
#: The dtype of each type that NumPy can hold, by id. Integers and float64 are never weights.
DTYPES: dict[int, np.dtype] = {format_.ggml_id: dtype for format_, dtype in PLAIN.items()} | {
    ggml_id: np.dtype(code)
    for ggml_id, code in {24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8"}.items()
}
#: Types that the `gguf` package lacks, since ggml has dropped them.
_OTHER_NAMES = {
    4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip
#: The package lacks the newest types' sizes, and counts Q8_1's two halves as floats.
_BLOCKS = {9: (32, 36)} | {f.ggml_id: (f.block_weights, f.block_bytes) for f in FORMATS}


def format_of(qtype: Any) -> Format:
    """Read a ``qtype`` argument: a name in any case, or ggml's id or enum."""
    if isinstance(qtype, bool) or not isinstance(qtype, (str, numbers.Integral)):
        raise TypeError(f"qtype is {qtype!r}; expected a name such as 'q4_k', or ggml's id or enum")
    for format_ in FORMATS:
        if qtype.lower() == format_.name if isinstance(qtype, str) else qtype == format_.ggml_id:
            return format_
    names = ", ".join(format_.name for format_ in FORMATS)
    raise ValueError(f"qtype is {_describe(qtype)}, which has no kernel; expected one of {names}")


def block_of(ggml_id: int) -> tuple[int, int]:
    """The weights and the bytes in a block. A type too new to have a known size has 0 bytes."""
    if ggml_id in _BLOCKS:
        return _BLOCKS[ggml_id]
    from gguf import GGML_QUANT_SIZES

    return GGML_QUANT_SIZES.get(ggml_id, (1, 0))


def _describe(qtype: Any) -> str:
    if isinstance(qtype, str):
        return repr(qtype)
    from gguf import GGMLQuantizationType

    names = _OTHER_NAMES | {member.value: member.name for member in GGMLQuantizationType}
    return names.get(qtype, str(qtype))
