"""The public functions as torch operators, for `torch.compile` and for gradients.

`runtime.host.plans` sends a call here only while it is being compiled or needs a gradient, since
torch's dispatcher takes longer than a small call. An operator's kernel is the public function.
The rest of this package is traced by `torch.compile`, and keeps to the Python that it can follow.

| Module | Has |
|---|---|
| `library` | How an operator is defined, and the keys by which operators find quantized weights |
| `sampling`, `sampling_results` | One operator for all of sampling, and its results' shapes |
| `linear`, `experts` | The products, and their gradients |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numbakern.torch_ops import experts, linear, sampling


def operator_for(name: str, given: dict[str, Any]) -> Callable[..., Any] | None:
    """What to call in place of the public function `name`, if anything takes these arguments."""
    for family in (linear, experts, sampling):
        operator = family.operator_for(name, given)
        if operator is not None:
            return operator
    return None
