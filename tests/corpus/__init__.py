"""Small programs that really fail, and healthy ones that look as if they might.

Each failing one is written anew after a public report. Those in `held_out` were written after the
rules, and scored once before any was changed. The causes are model-labelled, in docstring fields:

link     the report
kind     the kind of diagnosis; `a|b` allows either
rank     the rank to name; `any` where all fail alike, and `none` where none is to be named
says     a pattern for the summary or the evidence
missed   why its cause is not found; the diagnosis must then say that it is unsure
runtime  other than ddp
needs    `soak` if it is slow, `copy` for a node without the folder, `mount` for the right to mount
"""

import ast
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.isolation import until

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Sample:
    path: Path
    link: str = ""
    kind: str = ""
    rank: str = "any"
    says: str = ""
    runtime: str = "ddp"
    needs: str = ""
    missed: str = ""

    def __str__(self):
        return self.path.stem

    def start(self, session, **options):
        """In the current folder."""
        shutil.copy(HERE / "kit.py", "kit.py")
        script = shutil.copy(self.path, "train.py")
        return session.run(script, runtime=self.runtime, max_restarts=0, **options)

    def diagnose(self, session, **options):
        """What is said of it once it has ended, or is reported to hang."""
        job = self.start(session, **options)

        def is_over():
            found = job.why()
            return job.state in ("succeeded", "failed") or (found and found.kind == "hang")

        try:
            until(is_over, 200)
            return job.why()
        finally:
            job.cancel(timeout=120)

    def check(self, found):
        assert found is not None, "there is no diagnosis"
        if self.missed:
            assert found.certainty == "unsure", found
            return
        assert found.kind in self.kind.split("|"), found
        assert self.rank == "any" or str(found.rank).lower() in self.rank.split("|"), found
        assert re.search(self.says, f"{found.summary}\n{found.evidence}"), found
        assert not re.search(r"/clustersession/(rank|runtimes|elastic)/", str(found)), found


def samples(*folders, needs=("", "mount")):
    found = []
    for path in sorted(path for folder in folders for path in (HERE / folder).glob("*.py")):
        docstring = ast.get_docstring(ast.parse(path.read_text()))
        found.append(Sample(path, **dict(re.findall(r"^(\w+): (.*)", docstring, re.MULTILINE))))
    return [sample for sample in found if sample.needs in needs]
