"""Examples for each path through the sampler, on which a wrong sampler would show.

Rows and filters drawn at random mostly leave one token, or equal ones, or a filter that cuts
nothing. So rows are drawn until several unequal tokens remain and every setting matters.
"""

from typing import NamedTuple

import numpy as np

from tests.sampling import reference
from tests.sampling.rows import is_near_a_cut

#: How a row is given. A mask goes with logits.
FORMS = ["logits", "masked", "probabilities"]
#: The share of the probability that each of an example's mistakes must move.
_LEAST_EFFECT = 0.08
_MOST_TRIES = 2000


class Path(NamedTuple):
    vocabularies: list[int]
    #: The values that each setting may take.
    choices: dict
    #: What a wrong sampler might use in place of a setting.
    mistakes: list[dict]


# Around a group, a tile and several splits. A top-k of up to 1,024 sorts its candidates.
_ANY, _LONG = [31, 33, 200, 1023, 1027, 2500], [2500, 4100]
_SHORT_K, _LONG_K = [7, 20, 50], [1025, 1100, 1500]
_TOP_P, _MIN_P = [0.1, 0.3, 0.6, 0.9], [0.02, 0.1, 0.3]
_JOINT, _K_FIRST = {"filter_order": "joint"}, {"filter_order": "top_k_first"}
_NO_K, _NO_P, _NO_MIN = {"top_k": 0}, {"top_p": 1.0}, {"min_p": 0.0}


def _top_k_paths(name, vocabularies, k):
    both = {"top_k": k, "top_p": _TOP_P}
    joint = both | {"filter_order": ["joint"]}
    return {
        name: Path(vocabularies, {"top_k": k}, [_NO_K]),
        f"{name}, then top-p": Path(vocabularies, both, [_NO_P, _JOINT]),
        f"{name}, then min-p": Path(vocabularies, {"top_k": k, "min_p": _MIN_P}, [_NO_MIN]),
        # Joint filters keep the shorter of two prefixes, so only one of them cuts a given row.
        f"{name}, joint, cut by top-p": Path(vocabularies, joint, [_NO_P, _K_FIRST]),
        f"{name}, joint, cut by top-k": Path(vocabularies, joint, [_NO_K, _K_FIRST]),
    }


PATHS = {
    "unfiltered": Path(_ANY, {}, []),
    "greedy": Path(_ANY, {"top_k": [1]}, [{"top_k": 2}]),
    "top-p": Path(_ANY, {"top_p": _TOP_P}, [_NO_P]),
    "min-p": Path(_ANY, {"min_p": _MIN_P}, [_NO_MIN]),
    "top-p, then min-p": Path(_ANY, {"top_p": [0.6, 0.9], "min_p": _MIN_P}, [_NO_MIN]),
    "short top-k of hundreds": Path([4100, 9000], {"top_k": [200, 500, 1024]}, [_NO_K]),
    **_top_k_paths("short top-k", [33, 200, *_LONG], _SHORT_K),
    **_top_k_paths("long top-k", _LONG, _LONG_K),
}


class Example(NamedTuple):
    row: np.ndarray
    #: The tokens that a mask allows, or None.
    allowed: np.ndarray | None
    settings: dict

    def masked_row(self):
        return self.row if self.allowed is None else np.where(self.allowed, self.row, -np.inf)

    def chances(self):
        return reference.distribution(self.masked_row(), **self.settings)

    def bitmask(self):
        bits = np.append(self.allowed, np.zeros(-len(self.row) % 32, bool))
        return np.packbits(bits, bitorder="little").view(np.int32)

    def changed(self, settings):
        return self._replace(settings=self.settings | settings)

    def sharpened(self):
        """At two thirds of the temperature."""
        if self.settings.get("from_probs"):
            row = self.row.astype(np.float64)
            return self._replace(row=((row / row.max()) ** 1.5).astype(np.float32))
        return self.changed({"temperature": self.settings["temperature"] / 1.5})


def mistaken(example, path):
    """What samplers with various faults would take `example` for, by the fault's name."""
    found = {str(mistake): example.changed(mistake) for mistake in PATHS[path].mistakes}
    if path == "greedy" and example.settings.get("temperature") == 0:
        found = {"not greedy": example.changed({"temperature": 1.0})}
    if path != "greedy":
        found["too cold"] = example.sharpened()
    if example.allowed is not None:
        found["mask ignored"] = example._replace(allowed=None)
    return found


def _candidate(rng, path, form, dtype):
    settings = {name: rng.choice(values).item() for name, values in PATHS[path].choices.items()}
    size = rng.choice(PATHS[path].vocabularies)
    row = rng.standard_normal(size) * rng.choice([0.8, 1.2, 1.6, 2.5])
    if rng.random() < 0.5:  # many ties
        row = (4 * row).round() / 4
    if rng.random() < 0.3:
        row.sort()
    row[rng.random(size) < rng.choice([0, 0.2])] = -np.inf
    if form == "probabilities":
        scales = [1, 6e4] if dtype == np.float16 else [1e-30, 1, 3e38]
        row, settings["from_probs"] = reference.weights_of(row) * rng.choice(scales), True
    else:
        settings["temperature"] = rng.uniform(0.2, 3)
        row = (row + rng.choice([0, -8, 5])) * settings["temperature"]
        if path == "greedy" and rng.random() < 0.5:
            settings = {"temperature": 0}
    allowed = rng.random(size) < 0.7 if form == "masked" else None
    return Example(row.astype(dtype), allowed, settings)


def _is_telling(example, path):
    rivals = chances = example.chances()
    if path == "greedy":
        rivals = example.changed({"top_k": 0, "temperature": 1}).chances()
    if len(np.unique(rivals[rivals > 0])) < 4 or rivals.max() > 0.4:
        return False
    if any(
        np.abs(wrong.chances() - chances).sum() / 2 < _LEAST_EFFECT
        for wrong in mistaken(example, path).values()
    ):
        return False
    return not is_near_a_cut(example.masked_row(), example.settings)


def example_of(path, form, dtype, seed):
    rng = np.random.default_rng(seed)
    for _ in range(_MOST_TRIES):
        example = _candidate(rng, path, form, dtype)
        if _is_telling(example, path):
            return example
    raise AssertionError(f"no telling example of {path} in {_MOST_TRIES} tries")
