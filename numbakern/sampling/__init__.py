"""Token sampling: one fused sampler, and the functions of FlashInfer and TVM on its kernels."""

from numbakern.sampling.api import sample
from numbakern.sampling.api_flashinfer import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from numbakern.sampling.api_penalties import apply_penalties
from numbakern.sampling.api_rows import (
    log_softmax,
    softmax,
    top_k_mask_logits,
    top_k_renorm_prob,
    top_k_renorm_probs,
    top_p_renorm_prob,
    top_p_renorm_probs,
)
from numbakern.sampling.api_scores import log_probs, top_k, top_log_probs
from numbakern.sampling.api_tvm import get_sample_index, multinomial_from_uniform

__all__ = [
    "apply_penalties",
    "chain_speculative_sampling",
    "get_sample_index",
    "log_probs",
    "log_softmax",
    "min_p_sampling_from_probs",
    "multinomial_from_uniform",
    "sample",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_log_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
