import errno
import os
from collections import Counter

import numpy as np
import pytest
import torch

from export.pipeline.workspace import Journal, Workspace
from runtime.bundle import MANIFEST, WEIGHTS, locks
from runtime.text.saved import SavedChat, read_state


@pytest.fixture
def scanner(monkeypatch):
    """Like a virus scanner on Windows, it refuses each change of an existing file once."""
    tries = Counter()

    def locking(change):
        def locked(path, *arguments, dir_fd=None):
            os.stat(path, dir_fd=dir_fd)
            tries[change, os.fspath(path)] += 1
            if tries[change, os.fspath(path)] % 2:
                raise PermissionError(errno.EACCES, "Access is denied")
            return change(path, *arguments, **({} if dir_fd is None else {"dir_fd": dir_fd}))

        return locked

    for name in ("rename", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, locking(getattr(os, name)))
    return tries


def test_a_chat_is_saved_under_a_scanner(tmp_path, scanner):
    file = tmp_path / "chat.json"
    SavedChat(messages=[]).write(file, {"state": np.arange(3)})
    assert read_state(file)["state"].tolist() == [0, 1, 2]
    SavedChat(system="New", messages=[]).write(file, {})
    assert (SavedChat.read(file).system, list(tmp_path.iterdir())) == ("New", [file])
    assert scanner


def test_a_bundle_is_published_over_an_older_one_under_a_scanner(tmp_path, scanner):
    for content in ("old", "new"):
        with Workspace.claim(tmp_path / "out") as workspace:
            workspace.staged.mkdir()
            workspace.write_journal(Journal(key="", settings={}, formats={}))
            workspace.save("hidden", torch.zeros(1))
            workspace.discard("hidden")
            (workspace.staged / "stale.onnx").touch()
            workspace.unstage()
            for name in (MANIFEST, WEIGHTS):
                (workspace.staged / name).write_text(content)
            workspace.publish()
    assert {file.name for file in tmp_path.rglob("*")} == {"out", MANIFEST, WEIGHTS}
    assert (tmp_path / "out" / WEIGHTS).read_text() == "new"


def test_a_lock_that_lasts_is_reported(tmp_path, scanner, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE", -1)
    (file := tmp_path / "file").touch()
    with pytest.raises(PermissionError, match="denied"):
        locks.patiently(file.unlink)
