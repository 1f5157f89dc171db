"""Locks on a file system without `flock`."""

import errno
import subprocess
import sys
import threading

import pytest

from cambium import CambiumError
from cambium.store import files, versions

fcntl = pytest.importorskip("fcntl")

LEASE_SECONDS = 0.5
KILLED_ELSEWHERE = f"""
import errno, fcntl, os, pathlib, socket, sys
def flock(*_): raise OSError(errno.ENOSYS, "no flock")
fcntl.flock, socket.gethostname = flock, lambda: "another-node"
from cambium.store import files
files.LEASE_SECONDS = {LEASE_SECONDS}
with files.exclusively(pathlib.Path(sys.argv[1])):
    os._exit(9)
"""


@pytest.fixture(autouse=True)
def without_flock(monkeypatch, request):
    def flock(*_):
        raise OSError(getattr(request, "param", errno.ENOSYS), "no flock")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.mark.parametrize("lock", [files.exclusively, versions.locked])
def test_the_lock_of_a_process_killed_on_another_node_is_taken_over(lock, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_ELSEWHERE, tmp_path]).returncode == 9
    (lease,) = tmp_path.glob("*.lease")
    assert "another-node" in lease.read_text()
    with lock(tmp_path):
        assert "another-node" not in lease.read_text()


def test_a_live_run_keeps_its_folder_for_longer_than_a_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.5)
    with files.exclusively(tmp_path):  # noqa: SIM117
        with pytest.raises(CambiumError, match="Another run"), files.exclusively(tmp_path):
            pass


@pytest.mark.parametrize("without_flock", files.NO_FLOCK, indirect=True)
def test_a_models_lock_nests_excludes_other_threads_and_leaves_nothing(tmp_path):
    events = []

    def write():
        with versions.locked(tmp_path):
            events.append("second")

    with versions.locked(tmp_path), versions.locked(tmp_path):
        other = threading.Thread(target=write)
        other.start()
        other.join(0.1)
        events.append("first")
    other.join()
    assert events == ["first", "second"]
    with versions.locked(tmp_path / "new"):
        pass
    assert not (tmp_path / "new").exists()
