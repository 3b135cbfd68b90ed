"""The GPU's launches, which `BACKENDS` imports when first needed."""

# ruff: noqa: F401
from numbakern.cache.fbgemm.cuda import (
    launch_fbgemm_lookup,
    launch_fbgemm_populate,
    launch_fbgemm_probe,
    launch_linearize,
)
from numbakern.cache.pool.cuda import launch_pool, pool_bytes
from numbakern.cache.populate.cuda import launch_populate
from numbakern.cache.populate.staging import read_missing_pages, stage_rows
from numbakern.cache.probe.cuda import launch_begin, launch_check, launch_probe
