"""The CPU back end: compilation, the thread policy and the SIMD layer."""
