import os

import pytest

from clustersession.runtimes.roles.logfiles import FollowedLogs


@pytest.mark.parametrize(
    ("mode", "text"), [("a", "more\n"), ("w", "ready\n"), ("w", "a longer first line\n")]
)
def test_only_what_is_new_is_read_of_a_file_that_an_earlier_run_left(tmp_path, mode, text):
    log = tmp_path / "ps.log"
    log.write_text("ready\n")
    os.utime(log, (0, 0))
    files = FollowedLogs(str(tmp_path), ["*.log"])
    assert files.read([]) == b""
    with log.open(mode) as file:
        file.write(text)
    assert files.read([]) == text.encode()
