"""A notebook's commands never reach a session that it did not choose."""

import pytest

import clustersession as cs
from tests.integration.kernel import Kernel


@pytest.mark.slow
@pytest.mark.parametrize("other_name", ["theirs", "ours"])
def test_after_its_session_has_ended_a_notebook_says_so(tmp_path, other_name):
    cs.start(cs.Local(gpus=0), name="ours", warm=False)
    notebook = Kernel(tmp_path)
    try:
        notebook.run("%cluster attach ours")
        cs.attach("ours").stop()
        with cs.start(cs.Local(gpus=0), name=other_name, warm=False) as other:
            for code in ("%%cluster\nmodel = None", "%cluster scale 2"):
                assert "has ended" in notebook.run(code, "error").text
            notebook.finish(notebook.begin("%cluster down"))
            assert (other.state, len(other.nodes()), len(other.ranks())) == ("ready", 1, 0)
            notebook.run(f"%cluster attach {other_name}\n%cluster down")
            assert other.state == "stopped"
    finally:
        notebook.close()
