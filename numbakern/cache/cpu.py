"""The CPU's launches, which `BACKENDS` imports when first needed."""

# ruff: noqa: F401
from numbakern.cache.fbgemm.cpu import (
    launch_fbgemm_lookup,
    launch_fbgemm_populate,
    launch_fbgemm_probe,
    launch_linearize,
)
from numbakern.cache.pool.cpu import launch_pool, pool_bytes
from numbakern.cache.populate.cpu import launch_populate
from numbakern.cache.probe.cpu import launch_begin, launch_check, launch_probe, read_missing_pages
