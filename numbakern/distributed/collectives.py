"""Everything that passes between ranks, which is all `torch.distributed`'s work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from numbakern.runtime.host.arrays import is_cupy
from numbakern.runtime.host.buffer import Buffer

T = TypeVar("T")
#: Other ranks raise these as they are, so that one ``except`` clause keeps all ranks in step.
_SHARED_ERRORS = IndexError, ValueError, TypeError


class Group:
    def __init__(self, group: Any) -> None:
        import torch.distributed

        self._torch, self._dist, self._group = torch, torch.distributed, group
        self.rank, self.size = self._dist.get_rank(group), self._dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group leaves out this rank; expected one that it belongs to")
        #: To other ranks, by `all_to_all`.
        self.bytes_sent = 0

    def check_device(self, device: str) -> None:
        backends, kind = self._dist.get_backend_config(self._group), device.partition(":")[0]
        if f"{kind}:" not in backends:
            raise ValueError(
                f"device is {device!r}, and the group's backends are {backends!r}; "
                f"expected a group with one for {kind}"
            )

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values: list[Any] = [None] * self.size
        self._dist.all_gather_object(values, value, self._group)
        return values

    def first_error(self, own: Exception | None) -> Exception | None:
        """This rank's error, or else one that stands for the first of the other ranks'."""
        kind = next((kind for kind in _SHARED_ERRORS if isinstance(own, kind)), RuntimeError)
        for rank, failure in enumerate(self.gather(own and (kind, str(own) or repr(own)))):
            if failure:
                return own or failure[0](f"on rank {rank}, {failure[1]}")
        return None

    def together(self, work: Callable[[], T]) -> T:
        """Do this rank's `work`, and raise on every rank if it raises on any."""
        own = None
        try:
            result = work()
        except Exception as error:
            own = error
        if first := self.first_error(own):
            raise first
        return result

    def all_to_all(
        self, context: Any, source: Buffer, sent: np.ndarray, received: np.ndarray
    ) -> Buffer:
        """Send each rank its part of `source`, and give all ranks' parts for this one, end to end.

        `sent` and `received` have the parts' sizes, in elements. `source` has a spare one after.
        """
        target = message_buffer(context, received, source.dtype)
        # Collectives follow torch's stream, and not CuPy's.
        has_other_stream = is_cupy(source.array)
        context.wait() if has_other_stream else context.flush()
        incoming, outgoing = (self._as_tensor(buffer.array)[:-1] for buffer in (target, source))
        self._dist.all_to_all_single(
            incoming, outgoing, received.tolist(), sent.tolist(), self._group
        )
        if has_other_stream:
            self._torch.cuda.current_stream(context.device).synchronize()
        self.bytes_sent += int(sent.sum() - sent[self.rank]) * source.itemsize
        return target

    def _as_tensor(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self._torch.from_numpy(array)
        return self._torch.from_dlpack(array) if is_cupy(array) else array


def message_buffer(context: Any, sizes: np.ndarray, dtype: np.dtype) -> Buffer:
    """Room for messages of these sizes. A spare element gives even none of them an address."""
    return context.empty((int(sizes.sum()) + 1,), dtype)
