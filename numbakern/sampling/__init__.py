"""Token sampling: one fused sampler, and the functions of FlashInfer and TVM on its kernels.

| Modules | Have |
|---|---|
| `api`, `flashinfer`, `tvm` | Functions, checked by `arguments`, `layouts` and `generators` |
| `cpu`, `cuda` | Their kernels and launches |
| `penalties`, `scores`, `speculative` | The rest of a server's step, each with its own `api` |
| `sampler`, `runs`, `inverse_cdf` | Ways to choose a token, written once against `steps` |
| `reduce`, `draw`, `topk`, `rejection`, `radix_select`, `epilogue` | The steps, for each device |
| `conversions`, `nan_scan` | Kernels that need none of the steps |
| `rows`, `ordering`, `weighting`, `settings`, `adjustments` | The terms that all of them use |
| `philox`, `softcap` | Arithmetic |
"""

from numbakern.sampling.api import (
    log_softmax,
    sample,
    softmax,
    top_k,
    top_k_mask_logits,
    top_k_renorm_prob,
    top_k_renorm_probs,
    top_p_renorm_prob,
    top_p_renorm_probs,
)
from numbakern.sampling.flashinfer import (
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from numbakern.sampling.generators import get_seed_and_offset
from numbakern.sampling.penalties.api import Penalties, apply_penalties
from numbakern.sampling.scores.api import Drawn, log_probs, sample_with_log_probs, top_log_probs
from numbakern.sampling.scores.softcap_sampler import softcap_sampling_from_logits
from numbakern.sampling.speculative.api import chain_speculative_sampling, verify_drafts
from numbakern.sampling.tvm import get_sample_index, multinomial_from_uniform

__all__ = [
    "Drawn",
    "Penalties",
    "apply_penalties",
    "chain_speculative_sampling",
    "get_sample_index",
    "get_seed_and_offset",
    "log_probs",
    "log_softmax",
    "min_p_sampling_from_probs",
    "multinomial_from_uniform",
    "sample",
    "sample_with_log_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softcap_sampling_from_logits",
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
    "verify_drafts",
]
