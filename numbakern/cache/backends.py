"""The cache's launches for each device."""

from numbakern.runtime.dispatch import Backends

BACKENDS = Backends("numbakern.cache")
