"""From floats to ggml's bytes. This runs on the CPU, wherever the floats are.

No format has a kernel of its own but Q8_0. `fitting` searches for the scales and codes within a
format's ranges, and `packing` finds from its description where their bits go.
"""
