"""One valid call of each sampling function."""

import inspect

import numpy as np

import numbakern as nk
from tests.api.arguments import from_module

COUNTERS = {"maybe_output_accepted_token_num", "maybe_output_emitted_draft_token_num"}
#: Other arguments that a call writes.
FURTHER_OUTPUTS = {"lse_out", "logprob_out", "kept_logprob_out"}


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
        "draft_ids": ids,
        **dict.fromkeys(["output_lengths", "prompt_lengths"], np.int32([2, 1, 0])),
        "softcap": np.float32([0, 3, 30]),
        "target_probs": probs[None].repeat(3, 0),
    }


def _without(function, *names):
    """For keywords that the shared tests cannot use: an `out` that is not the whole result."""

    def call(**arguments):
        return function(**arguments)

    signature = inspect.signature(function)
    kept = [each for each in signature.parameters.values() if each.name not in names]
    call.__signature__ = signature.replace(parameters=kept)
    return call


def _sample_with_penalties(
    logits,
    output_ids,
    prompt_ids,
    output_lengths,
    repetition,
    frequency,
    bias_ids,
    bias_values,
    seed,
):
    lists = {"output_lengths": output_lengths, "bias_ids": bias_ids, "bias_values": bias_values}
    penalties = nk.sampling.Penalties(
        output_ids, prompt_ids, repetition=repetition, frequency=frequency, **lists
    )
    return nk.sample(logits, penalties=penalties, seed=seed)


def calls(device):
    values = _values()
    for name, function, arguments in from_module(nk.sampling, values):
        if name == "verify_drafts":
            arguments["logits"] = np.log(values["target_probs"])
        if name == "log_probs":
            filtered = arguments | {"token_ids": values["token_ids"][:, 0]}
            yield "log_probs with filters", function, filtered
            arguments = {key: arguments[key] for key in ("logits", "token_ids", "temperature")}
        if name in ("sample_with_log_probs", "verify_drafts", "softcap_sampling_from_logits"):
            function = _without(function, "out")
        if name != "get_seed_and_offset":  # which takes no array
            yield name, function, arguments
    names = inspect.signature(_sample_with_penalties).parameters
    yield "sample with penalties", _sample_with_penalties, {key: values[key] for key in names}
