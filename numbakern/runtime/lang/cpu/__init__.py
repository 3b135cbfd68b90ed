"""SIMD vectors, and what else only the CPU has."""
