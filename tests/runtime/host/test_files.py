"""A file that is replaced is either whole or as it was."""

import numpy as np
import pytest

from numbakern.runtime.host.files import replacing


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    return path


def test_a_reader_of_the_old_file_keeps_its_bytes(old):
    mapped = np.memmap(old, mode="r")
    with replacing(old) as draft:
        draft.write_bytes(b"newer")
    assert (old.read_bytes(), mapped.tobytes()) == (b"newer", b"old")
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_leaves_only_the_old_file(old, error):
    with pytest.raises(error), replacing(old) as draft:
        draft.write_bytes(b"ha")
        raise error
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


def test_links_and_permissions_stay(old):
    old.chmod(0o600)
    link = old.with_name("link")
    link.symlink_to(old)
    with replacing(link) as draft:
        draft.write_bytes(b"new")
    assert link.is_symlink()
    assert (old.read_bytes(), old.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_folder_and_a_missing_folder_are_refused_before_any_work(tmp_path):
    with pytest.raises(ValueError, match="no regular file"):
        replacing(tmp_path).__enter__()
    with pytest.raises(FileNotFoundError, match="existing folder"):
        replacing(tmp_path / "missing" / "weights").__enter__()
