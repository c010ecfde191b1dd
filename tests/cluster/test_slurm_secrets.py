"""Slurm stores a job's environment, where administrators and accounting can read it."""

import os

import clustersession as cs
from tests.cluster.bed import FOLDER, provider


def test_the_shells_tokens_reach_the_ranks_and_not_the_jobs_record(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-shell")
    with cs.start(provider("slurm"), env={"API_KEY": "from-env"}, warm=False) as s:
        seen = s.run(lambda: (os.environ["HF_TOKEN"], os.environ["API_KEY"])).wait(120)
        assert seen == [("from-the-shell", "from-env")]
        records = [path.read_bytes() for path in FOLDER.rglob("job.*/environment")]
    assert any(b"PATH=" in record for record in records)
    assert not any(b"from-the-shell" in record or b"from-env" in record for record in records)
