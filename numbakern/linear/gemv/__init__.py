"""GEMV, the product for one token: out[N] = W[N, K] @ x[K] + bias[N].

Each weight is used once, so memory sets the pace, and weights are decoded in registers as they
stream past. Codes meet int8 activations in integer dot products, which are then scaled. Float
weights meet float activations.
"""
