"""A metric that is declared and sampled shows up everywhere, and older histories still open."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import clustersession as cs
from clustersession.history.writer import Writer
from clustersession.model.metrics import Load
from clustersession.model.orders import Label
from clustersession.model.records import Sample
from tests.isolation import until

FIELD = '    gizmos: int | None = field(default=None, metadata=metric("Gizmos", "count"))\n'
SAMPLING = """
from dataclasses import replace
_measure = Meter.measure
Meter.measure = lambda *arguments: replace(_measure(*arguments), gizmos=4242)
"""
PROGRAM = """
import pathlib, time
import clustersession as cs
from click.testing import CliRunner
from clustersession.client.background_loop import run_blocking
from clustersession.frontends.cli.main import verbs
from clustersession.frontends.jupyter.views import curves, messages
from clustersession.history.writer import Writer
from clustersession.model.metrics import Load
from clustersession.model.orders import Label
from clustersession.model.records import Sample

def charts(session):
    sent, window = [], messages.CurvesSubscription((1,), 100, (0, 2 * time.time()), None, None)
    run_blocking(curves.feed_curves(session._async._connection, "", window, sent.append))
    return [m.title for m in sent[0].metrics if any(m.name == c.name for c in sent[0].curves)]

with cs.start(cs.Local(gpus=0), warm=False) as session:
    session.run(["sleep", "600"])
    while "Gizmos" not in charts(session) or session.metrics().empty:
        time.sleep(0.1)
    assert list(session.ranks().gizmos) == [4242]
    assert set(session.metrics().gizmos) == {4242}
    for verb in ("status", "top"):
        shown = CliRunner().invoke(verbs, [verb]).output
        assert "gizmos" in shown and "4242" in shown, shown
    CliRunner().invoke(verbs, ["report", "report.html"])
    assert "<figcaption>Gizmos<" in pathlib.Path("report.html").read_text()

older = cs.attach("older").metrics()
assert len(older) and older.gizmos.isna().all() and older.rss_bytes.notna().all()

writer = Writer(pathlib.Path.cwd() / "continued")
writer.add_samples("node-0", [Sample(2, Label(1, 1, 0), Load(rss_bytes=2, gizmos=7))])
rows = writer.database.execute("SELECT rss_bytes, gizmos FROM metrics").fetchall()
assert rows == [(1, None), (2, 7)], rows
"""


def test_a_field_and_its_sampling_are_all_that_a_metric_needs(tmp_path, monkeypatch):
    package = shutil.copytree(Path(cs.__file__).parent, tmp_path / "site/clustersession")
    declarations, end = package / "model/metrics.py", "\n\ndef _column_type"
    declarations.write_text(declarations.read_text().replace(end, FIELD + end))
    with (package / "agent/sampling.py").open("a") as sampling:
        sampling.write(SAMPLING)

    monkeypatch.setenv("CLUSTERSESSION_HOME", str(tmp_path / "home"))
    with cs.start(cs.Local(gpus=0), name="older", warm=False) as session:
        session.run(["sleep", "600"])
        until(lambda: not session.metrics().empty)
    (tmp_path / "continued").mkdir()
    writer = Writer(tmp_path / "continued")
    writer.add_samples("node-0", [Sample(1, Label(1, 1, 0), Load(rss_bytes=1))])
    writer.close()

    env = {**os.environ, "PYTHONPATH": str(package.parent), "COLUMNS": "200"}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env, check=True)
