"""GEMM, the product for several tokens: out[M, N] = x[M, K] @ W[N, K].T + bias[N].

A *panel* is the neighbouring rows that one task or thread block owns. It goes along K one *k-tile*
at a time, and each weight that it unpacks serves many tokens. The CPU unpacks into its L1 cache,
and the GPU into the operands of tensor cores. Precise products of one token also come here,
if the weights are quantized.
"""
