"""What another user has put at one of our paths is never used."""

import os
import pickle
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.client import profiles
from clustersession.host.folders import runtime_folder
from clustersession.transport.bootstrap import private_base
from tests.exposure import STRANGER, needs_root

CHOOSERS = [runtime_folder, lambda: Path(private_base(None))]


def of_a_stranger(path):
    path.mkdir(0o700)
    os.chown(path, STRANGER, STRANGER)


def link_to_our_own(path):
    path.with_name("precious").mkdir(0o700, exist_ok=True)
    path.symlink_to("precious")


def open_to_all(path):
    path.mkdir()
    path.chmod(0o777)


@pytest.mark.parametrize("choose", CHOOSERS, ids=["client", "node"])
@pytest.mark.parametrize(
    "plant",
    [
        pytest.param(of_a_stranger, marks=needs_root),
        link_to_our_own,
        lambda path: path.symlink_to("nowhere"),
        open_to_all,
        Path.touch,
    ],
)
def test_a_name_that_is_taken_is_passed_over_for_good(tmp_path, monkeypatch, plant, choose):
    monkeypatch.setenv("CLUSTERSESSION_TMP", str(tmp_path))
    usual = tmp_path / f"clustersession-{os.getuid()}"
    plant(usual)
    plant(Path(f"{usual}-1"))
    assert choose() == Path(f"{usual}-2")
    assert choose().stat().st_mode & 0o777 == 0o700
    usual.rename(tmp_path / "gone")
    assert {each() for each in CHOOSERS} == {Path(f"{usual}-2")}


@pytest.mark.parametrize("choose", CHOOSERS, ids=["client", "node"])
def test_where_no_folder_can_be_made_the_error_says_what_to_set(tmp_path, monkeypatch, choose):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CLUSTERSESSION_TMP", str(tmp_path / "file"))
    with pytest.raises((cs.ClusterError, SystemExit), match="CLUSTERSESSION_TMP"):
        choose()


@needs_root
def test_a_strangers_session_in_our_home_is_not_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(tmp_path))
    (tmp_path / "sessions/demo").mkdir(parents=True)
    of_a_stranger(tmp_path / "sessions/demo/1")
    with pytest.raises(cs.ClusterError, match=r"another user.*CLUSTERSESSION_HOME"):
        cs.attach("demo")


@needs_root
@pytest.mark.parametrize(("mode", "used"), [(0o1777, False), (0o775, True)])
def test_anothers_profile_counts_only_where_not_everyone_can_write(tmp_path, mode, used):
    (tmp_path / profiles.FILE).write_text("[profiles.local]\nsetup = 'theirs'")
    os.chown(tmp_path / profiles.FILE, STRANGER, STRANGER)
    tmp_path.chmod(mode)
    assert ("setup" in profiles.resolve("local", {}, tmp_path / "below")[1]) == used


@needs_root
def test_a_strangers_checkpoint_in_an_open_folder_is_not_loaded(tmp_path):
    from clustersession.elastic.checkpoints import Checkpoints

    planted = tmp_path / "job-theirs-1-attempt-1-step-00000002.pt"
    planted.write_bytes(pickle.dumps(None))
    tmp_path.chmod(0o1777)
    checkpoints = Checkpoints(tmp_path, 1, "always", print)
    with pytest.raises(cs.ClusterError, match="is damaged"):
        checkpoints.load(None)
    os.chown(planted, STRANGER, STRANGER)
    assert checkpoints.load(None) is None
