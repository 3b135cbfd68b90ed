import io
from types import SimpleNamespace

import pytest
import tqdm

from numbakern.runtime.host import progress


@pytest.fixture
def terminal(monkeypatch):
    """What progress bars write, if standard error were a terminal and no work were too short."""
    written, bar = io.StringIO(), tqdm.tqdm
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "sys", SimpleNamespace(stderr=SimpleNamespace(isatty=lambda: 1)))
    monkeypatch.setattr(tqdm, "tqdm", lambda *args, **options: bar(*args, file=written, **options))
    return written
