"""Online softmax: one pass finds each split's maximum and sum of weights, and then the row's.

A running sum is rescaled whenever the maximum grows (Milakov and Gimelshein, "Online normalizer
calculation for softmax", 2018). For logits the weights are exponentials: see `weighting`.
"""

#: What later steps need of `reduce_row`: the splits' sums, for `total_weight` and the draws; the
#: buckets' maxima, for `find_candidates`; or maxima that let `sum_kept`, `attempt` and `exact_cut`
#: skip tokens. The last two exclude each other.
SUMS, BUCKET_MAXIMA, SKIPPING = 1, 2, 4
#: Without this need, the threads that have no more to do are told that the row is empty.
BROADCAST = 8

#: While ``|maximum * scale|`` is below this, an exponent can be one fused multiply-add.
FUSED_LIMIT = 2**22
