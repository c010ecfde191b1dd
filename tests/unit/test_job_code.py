"""A job's code arrives at an agent in pieces, over links that can drop."""

import pytest

from clustersession.agent.job_code import JobCodeFile
from clustersession.agent.reserve import Reserve
from clustersession.host.temp_files import TempFiles
from clustersession.protocol.agent import AskCode, JobCode


@pytest.fixture
def code(tmp_path):
    files = TempFiles(str(tmp_path))
    yield JobCodeFile(lambda job: f"{tmp_path}/code-{job}", files, Reserve(str(tmp_path)))
    files.drop(str(tmp_path))


def test_a_new_link_goes_on_where_the_last_one_dropped(code, tmp_path):
    first, second = JobCode(1, b"ab", 0, 4), JobCode(1, b"cd", 2, 2)
    asked = [code.add(piece) for piece in (first, second, first, second)]
    assert (asked, code.awaited) == ([AskCode(1, 2), AskCode(1, 4), AskCode(1, 4), None], 1)
    assert (code.add(JobCode(1, b"ef", 4, 0)), code.add(first), code.awaited) == (None, None, None)
    assert (tmp_path / "code-1").read_bytes() == b"abcdef"


def test_a_late_piece_of_an_earlier_job_is_ignored(code, tmp_path):
    for piece in (JobCode(1, b"ab", 0, 2), JobCode(2, b"xy", 0, 1), JobCode(1, b"cd", 2, 0)):
        code.add(piece)
    code.add(JobCode(2, b"z", 2, 0))
    assert {file.name: file.read_bytes() for file in tmp_path.glob("code-*")} == {"code-2": b"xyz"}


def test_code_that_cannot_be_written_leaves_no_part_and_holds_no_worker_back(code, tmp_path):
    code.add(JobCode(1, b"ab", 0, 2))
    (tmp_path / "code-1").unlink()
    assert (code.add(JobCode(1, b"cd", 2, 0)), code.awaited) == (None, None)
    assert list(tmp_path.glob("code-*")) == []
