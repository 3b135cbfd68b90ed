"""TorchRec's `EmbeddingBagCollection`, served by an `EmbeddingCache`.

Its `state_dict` is a stored format, which docs/serving.md describes.
"""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from numbakern.cache import EmbeddingCache, EmbeddingTable
from numbakern.cache.files import check_named_tables
from numbakern.cache.pages import is_mapped
from numbakern.cache.row_lists import read_remappings
from numbakern.runtime.dtypes import FLOATS
from numbakern.runtime.host.checks import check_choice, check_flag, is_list, parse_dtype

_STATE_VERSION = 1
#: A row type's place here is its number in a `state_dict`, so new ones go at the end.
_ROW_TYPES = "fp32", "fp16", "int8", "int4", "int2", "fp8", "int8_f32"


def _read_features(features: Any, tables: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each feature's name and table, table by table as in TorchRec's result."""
    expected = "expected a mapping from each feature's name to its table's"
    if not isinstance(features, Mapping):
        raise TypeError(f"features is of type {type(features).__name__}; {expected}")
    readers: dict[str, list[str]] = {name: [] for name in tables}
    for feature, names in features.items():
        for name in names if is_list(names) and names else [names]:
            if not isinstance(feature, str) or not isinstance(name, str):
                raise TypeError(f"features maps {feature!r} to {names!r}; {expected}")
            if name not in tables:
                raise ValueError(
                    f"feature {feature!r} reads table {name!r}; expected one of {list(tables)}"
                )
            readers[name].append(feature)
    if not features:
        raise ValueError(f"features is empty; {expected}")
    return [(feature, name) for name, own in readers.items() for feature in dict.fromkeys(own)]


def _by_table(option: str, value: Any, names: Sequence[str]) -> dict[str, Any]:
    """Read one value for all tables, a list with one for each, or a mapping with some."""
    if isinstance(value, Mapping):
        if unknown := [name for name in value if name not in names]:
            raise ValueError(f"{option} names table {unknown[0]!r}; expected one of {list(names)}")
        return dict(value)
    if is_list(value) and len(value) != len(names):
        raise ValueError(
            f"{option} has {len(value)} entries; expected one for each of {len(names)} tables"
        )
    return dict(zip(names, value if is_list(value) else [value] * len(names), strict=True))


def _as_tensor(array: np.ndarray) -> Tensor:
    """Without a copy, since a table may be larger than memory."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.ascontiguousarray(array))


def _memory_of(table: EmbeddingTable) -> tuple[Any, ...]:
    return table.data.ctypes.data, table.data.shape, table.data.strides


def _table_from_state(
    key: str, data: Any, format_: Any, old: EmbeddingTable, borrows: bool
) -> EmbeddingTable:
    numbers = format_.tolist() if isinstance(format_, Tensor) and format_.ndim == 1 else format_
    known = [[_STATE_VERSION, number, old.dim] for number in range(len(_ROW_TYPES))]
    if not isinstance(numbers, list) or numbers not in known:
        raise ValueError(
            f"{key}_format is {numbers}; expected version {_STATE_VERSION}, a row type's number "
            f"and dim {old.dim}. A later version needs a later numbakern"
        )
    if not isinstance(data, Tensor):
        raise ValueError(f"{key} is of type {type(data).__name__}; expected a tensor")
    table = EmbeddingTable(data.cpu(), _ROW_TYPES[known.index(numbers)], old.dim)
    if table.row_type == old.row_type and _memory_of(table) == _memory_of(old):
        return old
    return table if borrows else EmbeddingTable(table.data.copy(), table.row_type, table.dim)


class EmbeddingBagCollection(nn.Module):
    """Pools a `KeyedJaggedTensor` into the `KeyedTensor` that TorchRec's module of this name gives.

    Args:
        tables: `EmbeddingTable`s by name. Those that no feature reads are left out.
        features: For each feature's name, its table's name, or a list of several.
        pooling: "sum" or "mean", for all tables or by a table's name.
        is_weighted: Whether the features' weights multiply the rows.
        placement: As for `EmbeddingCache`, or by a table's name. By default, the CPU reads a table
            in RAM where it lies, and every other table is cached.
        index_remapping: As for `EmbeddingCache`, or by a table's name.
        **options: `device`, and the other options of `EmbeddingCache`.
    """

    def __init__(
        self,
        tables: Mapping[str, EmbeddingTable],
        features: Mapping[str, str | Sequence[str]],
        *,
        pooling: Any = "sum",
        is_weighted: bool = False,
        output_dtype: Any = torch.float32,
        placement: Any = None,
        index_remapping: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        tables = check_named_tables(tables)
        pairs, names = _read_features(features, tables), list(tables)
        if "feature_table_map" in options:
            raise TypeError("feature_table_map is given; expected only features, which sets it")
        self._features = [feature for feature, _ in pairs]
        uses = Counter(self._features)
        self._keys = [feature if uses[feature] == 1 else f"{feature}@{of}" for feature, of in pairs]
        self._dims = [tables[name].dim for _, name in pairs]
        poolings = _by_table("pooling", pooling, names)
        modes = [check_choice("pooling", poolings.get(n, "sum"), ("sum", "mean")) for _, n in pairs]
        self._mode = modes[0] if len(set(modes)) == 1 else tuple(modes)
        self._is_weighted = check_flag("is_weighted", is_weighted)
        self._dtype = parse_dtype("output_dtype", output_dtype, FLOATS)
        self._placements = _by_table("placement", placement, names)
        used = {name: tables[name] for _, name in pairs}
        numbers = {name: number for number, name in enumerate(used)}
        device = options.pop("device", "cpu")
        options["feature_table_map"] = [numbers[name] for _, name in pairs]
        self._options = options
        self._serve(used, _by_table("index_remapping", index_remapping, names), device)

    def _serve(
        self, tables: dict[str, EmbeddingTable], remappings: dict[str, Any], device: Any
    ) -> None:
        """Start a new cache. If that fails, the module stays as it was."""
        listed, placements = list(tables.values()), []
        maps = read_remappings([remappings.get(name) for name in tables], listed)
        for name, table in tables.items():
            is_at_hand = str(device) == "cpu" and not is_mapped(table.data)
            placements.append(self._placements.get(name) or ("device" if is_at_hand else "cache"))
        #: For `stats`, `update` and the like. Its tables are numbered in the order of `tables`.
        self.cache = EmbeddingCache(
            listed, device=device, placement=placements, index_remapping=maps, **self._options
        )
        self._tables, self._remappings = tables, dict(zip(tables, maps, strict=True))

    @property
    def tables(self) -> Mapping[str, EmbeddingTable]:
        """The tables in use, by name."""
        return MappingProxyType(self._tables)

    @property
    def device(self) -> torch.device:
        """Where features and results are."""
        return torch.device(self.cache.device)

    def is_weighted(self) -> bool:
        """Whether the features' weights are used."""
        return self._is_weighted

    def forward(self, features: Any) -> Any:
        """Features are found by name, and others are ignored."""
        from torchrec.sparse.jagged_tensor import KeyedTensor

        indices, offsets, weights = self._read_bags(features)
        pooled = self.cache.lookup(
            indices, offsets, mode=self._mode, weights=weights, dtype=self._dtype
        )
        return KeyedTensor(self._keys, self._dims, pooled)

    def prefetch(self, features: Any) -> None:
        """Fetch the rows of a later call."""
        self.cache.prefetch(*self._read_bags(features)[:2])

    def _read_bags(self, features: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(
                f"features is of type {type(features).__name__}; expected a KeyedJaggedTensor"
            )
        weights = features.weights_or_none() if self._is_weighted else None
        if self._is_weighted and weights is None:
            raise ValueError("features has no weights; expected some, since is_weighted is True")
        is_in_order = features.keys() == self._features
        if not is_in_order or features.variable_stride_per_key():
            order = self._find_features(features)
        if features.inverse_indices_or_none() is not None:
            raise ValueError("features has inverse_indices; expected a bag for every sample")
        if is_in_order:
            return features.values(), features.offsets(), weights

        def in_order(values: Tensor, starts: list[int]) -> Tensor:
            pieces = values.tensor_split(starts[1:-1])
            return torch.cat([pieces[number] for number in order])

        # Unlike FBGEMM's `permute`, slices stay in bounds, and leave bad lengths to the cache.
        first_bags = list(itertools.accumulate(features.stride_per_key(), initial=0))
        offsets = nn.functional.pad(in_order(features.lengths(), first_bags).cumsum(0), (1, 0))
        starts = features.offset_per_key()
        weights = None if weights is None else in_order(weights, starts)
        return in_order(features.values(), starts), offsets, weights

    def _find_features(self, features: Any) -> list[int]:
        """Each of our features' place among the keys."""
        places = {key: number for number, key in enumerate(features.keys())}
        if absent := [name for name in dict.fromkeys(self._features) if name not in places]:
            raise ValueError(f"features has the keys {list(places)}; expected {absent} too")
        order, batches = [places[name] for name in self._features], features.stride_per_key()
        for name, number in zip(self._features, order, strict=True):
            if batches[number] != batches[order[0]]:
                raise ValueError(
                    f"feature {name!r} has a batch of {batches[number]}, and "
                    f"{self._features[0]!r} one of {batches[order[0]]}; expected equal batch sizes"
                )
        return order

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and `cuda` move the cache, which starts empty there. The tables stay on the host."""
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            self._serve(self._tables, self._remappings, device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, table in self._tables.items():
            key = f"{prefix}embedding_bags.{name}."
            numbers = _STATE_VERSION, _ROW_TYPES.index(table.row_type), table.dim
            destination[key + "weight"] = _as_tensor(table.data)
            destination[key + "weight_format"] = torch.tensor(numbers, device="cpu")
            if (remapping := self._remappings[name]) is not None:
                destination[key + "index_remapping"] = _as_tensor(remapping)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *reports: Any
    ) -> None:
        """The state's tables take the place of the module's, which are never written."""
        _, missing, _, errors = reports
        tables, remappings = dict(self._tables), dict(self._remappings)
        borrows = local_metadata.get("assign_to_params_buffers", False)
        rest = dict(state_dict)
        try:
            for name, old in self._tables.items():
                key = f"{prefix}embedding_bags.{name}."
                if key + "weight" not in rest:
                    missing.append(key + "weight")
                    continue
                data, format_, remappings[name] = (
                    rest.pop(key + part, None)
                    for part in ("weight", "weight_format", "index_remapping")
                )
                tables[name] = _table_from_state(key + "weight", data, format_, old, borrows)
            if len(rest) < len(state_dict):
                self._serve(tables, remappings, self.device)
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix}embedding_bags cannot be loaded: {error}")
        super()._load_from_state_dict(rest, prefix, local_metadata, *reports)

    def extra_repr(self) -> str:
        return f"tables={list(self._tables)}, features={self._keys}, device={self.device}"
