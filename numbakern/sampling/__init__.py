"""Token sampling: one fused sampler, and the functions of FlashInfer and TVM on its kernels.

| Modules | Have |
|---|---|
| `api`, `flashinfer`, `tvm` | The public functions, checked by `arguments` and `generators` |
| `cpu`, `cuda` | The kernels and their launches |
| `sampler`, `inverse_cdf`, `speculative` | Ways to choose a token, written once against `steps` |
| `reduce`, `draw`, `topk`, `rejection`, `radix_select`, `epilogue` | The steps, for each device |
| `penalties`, `nan_scan` | Kernel bodies that need none of the steps |
| `rows`, `ordering`, `weighting`, `settings`, `philox` | The terms that all of them use |
"""

from numbakern.sampling.api import (
    apply_penalties,
    log_probs,
    log_softmax,
    sample,
    softmax,
    top_k,
    top_k_mask_logits,
    top_k_renorm_prob,
    top_k_renorm_probs,
    top_log_probs,
    top_p_renorm_prob,
    top_p_renorm_probs,
)
from numbakern.sampling.flashinfer import (
    chain_speculative_sampling,
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from numbakern.sampling.tvm import get_sample_index, multinomial_from_uniform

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
