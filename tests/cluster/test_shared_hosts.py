"""What the other users of a cluster's hosts can see and plant."""

import secrets

import pytest

import clustersession as cs
from tests.cluster.bed import PRIVATE, bed, output, provider
from tests.exposure import STRANGER, commands_with
from tests.isolation import until


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_planted_folder_is_passed_over_and_no_command_line_has_a_secret(kind):
    above, secret = PRIVATE / kind, secrets.token_hex(8)
    planted = above / "clustersession-0"
    bed("on", "n1", "install", "-d", "-m", "1777", above)
    bed("on", "n1", "install", "-d", "-m", "777", "-o", STRANGER, planted)
    on_n1 = cs.SSH(["n1"]) if kind == "ssh" else provider(kind, options=["--nodelist=n1"])
    script = "echo ${#OF_SESSION} ${#OF_JOB} $CLUSTERSESSION_WORKER; exec sleep 600"
    with cs.start(on_n1, warm=False, env={"CLUSTERSESSION_TMP": above, "OF_SESSION": secret}) as s:
        job = s.run(["sh", "-c", script], env={"OF_JOB": secret})
        assert until(lambda: list(job.logs().text))[0].startswith(f"16 16 {planted}-1/")
        assert commands_with("sleep 600")  # so the nodes are in sight
        assert commands_with(secret) == []
        assert secret not in output("scontrol", "show", "job") + s.events().to_csv()
    assert bed("on", "n1", "ls", "-A", planted) == ""
