"""Whole transformers models in Q4_K, against the same models in bfloat16."""
