"""Benchmarks of every family against its peers. Run ``python -m bench --help``."""
