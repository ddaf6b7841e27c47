"""Atomic writes never lose an existing file."""

import sys

import pytest

from gpubp.utils.atomic import FileType, check_writable, open_atomic
from gpubp.utils.paths import as_path

NOTE = FileType("a note", lambda path: path.read_bytes().startswith(b"note"))


def test_tilde_expands_only_for_a_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert as_path("~/d.csv") == tmp_path / "d.csv"
    assert as_path("~$draft.csv").name == "~$draft.csv"


@pytest.mark.parametrize("old_content", [None, b"", b"note 1"])
def test_missing_empty_or_same_type_file_is_replaced(tmp_path, old_content):
    path = tmp_path / "out"
    if old_content is not None:
        path.write_bytes(old_content)
    with open_atomic(path, NOTE) as file:
        file.write(b"note 2")
    assert path.read_bytes() == b"note 2" and list(tmp_path.iterdir()) == [path]


def test_file_of_another_type_is_preserved(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"data")
    with pytest.raises(FileExistsError, match="is not a note"):
        check_writable(path, NOTE)
    with pytest.raises(FileExistsError, match="is not a note"), open_atomic(path, NOTE) as file:
        file.write(b"note")
    assert path.read_bytes() == b"data" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_permissions_are_copied_from_mode_source(tmp_path):
    (tmp_path / "private").touch(mode=0o600)
    with open_atomic(tmp_path / "out", NOTE, mode_source=tmp_path / "private") as file:
        file.write(b"note")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
