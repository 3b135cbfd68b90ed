"""Benchmarks of every family against its peers. Run ``python -m bench --help``.

The modules of this folder are commands. What they are built from is in the subfolders.
"""
