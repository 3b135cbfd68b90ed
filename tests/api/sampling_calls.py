"""One valid call of each sampling function."""

import numpy as np

import numbakern as nk
from tests.api.arguments import from_module

COUNTERS = {"maybe_output_accepted_token_num", "maybe_output_emitted_draft_token_num"}


def _values():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.ones(70), 3).astype(np.float32)
    ids = np.int32([[5, 69], [0, -1], [3, 3]])
    return {
        **dict.fromkeys(["logits", "values"], np.log(probs)),
        **dict.fromkeys(["probs", "prob"], probs),
        **dict.fromkeys(["output_ids", "prompt_ids", "bias_ids", "token_ids"], ids),
        **dict.fromkeys(["indices", "sample_indices"], np.int64([2, 0, 1])),
        **dict.fromkeys(["temperature", "top_p", "repetition"], np.float32([0.5, 1, 0.8])),
        **dict.fromkeys(["min_p", "uniform_sample", "frequency"], np.float32([0.1, 0.5, 0])),
        **dict.fromkeys(["top_k", "seed", "offset"], np.int64([9, 40, 1])),
        **dict.fromkeys(["k", "n"], 4),
        **dict.fromkeys(COUNTERS, np.int32([1, 2, 3])),
        "cumulative_prob": probs.cumsum(axis=1),
        "bitmask": np.int32([[-2, 255, 7]] * 3),
        "bias_values": np.float32(ids),
        "draft_probs": probs[:, None].repeat(2, 1),
        "draft_token_ids": ids.clip(0),
        "target_probs": probs[None].repeat(3, 0),
    }


def calls(device):
    return from_module(nk.sampling, _values())
