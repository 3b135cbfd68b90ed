"""The cache's launches for each device."""

from numbakern.runtime.host.dispatch import Backends

BACKENDS = Backends("numbakern.cache")
