"""The ggml types that have kernels, and finding one by its name or id."""

import enum
import numbers
from typing import Any

from numbakern.linear.format import Format
from numbakern.linear.types_32 import IQ4_NL, MXFP4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0
from numbakern.linear.types_iq import IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_XS
from numbakern.linear.types_k import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from numbakern.linear.types_plain import BF16, F16, F32
from numbakern.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

#: The formats that are arrays of a NumPy dtype.
PLAIN = {F32: FLOAT32, F16: FLOAT16, BF16: BFLOAT16}
QUANTIZED = (
    *(Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL, MXFP4),
    *(Q6_K, Q5_K, Q4_K, Q3_K, Q2_K),
    *(IQ4_XS, IQ3_S, IQ3_XXS, IQ2_XXS),
)
FORMATS = (*PLAIN, *QUANTIZED)


def format_of(qtype: Any) -> Format:
    """Read a ``qtype`` argument: a name in any case, or ggml's id or enum."""
    if isinstance(qtype, bool) or not isinstance(qtype, (str, numbers.Integral)):
        raise TypeError(f"qtype is {qtype!r}; expected a name such as 'q4_k', or ggml's id or enum")
    for format_ in FORMATS:
        if qtype.lower() == format_.name if isinstance(qtype, str) else qtype == format_.ggml_id:
            return format_
    names = ", ".join(format_.name for format_ in FORMATS)
    raise ValueError(f"qtype is {_describe(qtype)}, which has no kernel; expected one of {names}")


def _describe(qtype: Any) -> str:
    if isinstance(qtype, str):
        return repr(qtype)
    from gguf import GGMLQuantizationType

    known: dict[int, enum.Enum] = {member.value: member for member in GGMLQuantizationType}
    return known[qtype].name if qtype in known else str(qtype)
