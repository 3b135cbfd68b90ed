"""Token sampling."""

from numbakern.sampling.api import sample

__all__ = ["sample"]
