from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import HOSTS, provider
from tests.corpus import samples
from tests.integration.helpers import PATIENCE, messages, printed, write

FAULTY = "[ $(hostname) != n1 ] || { echo 'uncorrectable ECC error' >&2; exit 1; }; hostname"


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_host_with_a_faulty_gpu_is_set_aside_and_the_job_goes_on_elsewhere(kind):
    with cs.start(provider(kind), nodes=1, warm=False) as s:
        job = s.run(["sh", "-c", FAULTY])
        job.wait(PATIENCE)
        assert (job.why().kind, printed(job)) == ("gpu_fault", ["n2"])
        assert "n1 is set aside" in messages(s, "host_set_aside")[0]
        s.scale(3, timeout=PATIENCE)
        assert sorted(s.nodes().host) == HOSTS[1:]
        why = "4 hosts, and n1 is set aside" if kind == "ssh" else r"set aside for failing \(n1\)"
        with pytest.raises(cs.BadInput if kind == "ssh" else cs.ClusterError, match=why):
            s.scale(4, timeout=PATIENCE)


@pytest.mark.slow
def test_a_host_that_failed_often_is_used_again_where_slurm_has_no_other():
    thrice = "[ $(hostname) != n1 ] || [ $CLUSTERSESSION_ATTEMPT -gt 3 ] || kill -KILL $$; sleep 1"
    with cs.start(provider("slurm"), nodes=4, warm=False) as s:
        s.run(["sh", "-c", thrice], max_restarts=9).wait(PATIENCE)
        assert "n1 is used again" in messages(s, "host_taken_back")[0]
        assert sorted(s.nodes().host) == HOSTS


def test_a_host_that_is_listed_twice_is_set_aside_with_both_its_places():
    with cs.start(cs.SSH(["n1", "n1", "n2"]), warm=False) as s:
        s.run(["sh", "-c", FAULTY]).wait(PATIENCE)
        with pytest.raises(cs.ClusterError, match=r"set aside for failing \(n1\)"):
            s.scale(2, timeout=PATIENCE)


def test_without_a_spare_host_the_job_fails_in_place_of_waiting_for_ever():
    with cs.start(cs.SSH(["n1"]), nodes=1, warm=False) as s:
        with pytest.raises(cs.JobFailed, match="has a faulty GPU"):
            s.run(["sh", "-c", FAULTY]).wait(PATIENCE)
        assert list(s.nodes().host) == ["n1"]


@pytest.mark.usefixtures("unshared")
def test_a_file_that_was_not_copied_is_said_to_be_just_that():
    write(".gitignore", "*.pkl\n*_pb2.py\ndata/\n")
    for path in ("scaler.pkl", "rpc/__init__.py", "rpc/time_pb2.py", "data/a.txt", ".netrc"):
        write(path, "")
    outside = Path.cwd().with_name(f"{Path.cwd().name}-vocabulary")
    outside.touch()
    with cs.start(cs.SSH(["n1"]), nodes=1, warm=False) as s:

        def diagnosis_of(target):
            with pytest.raises(cs.JobFailed) as failure:
                s.run(target).wait(PATIENCE)
            return failure.value.diagnosis

        for sample in samples("failing", "held_out", needs=("copy",)):
            sample.check(sample.diagnose(s))
        assert "`data/`" in diagnosis_of(["cat", "data/a.txt"]).summary
        assert "a credential" in diagnosis_of(write("a.py", "open('.netrc')")).summary
        assert "lies outside" in diagnosis_of(write("b.py", f"open('{outside}')")).summary
        assert diagnosis_of(write("c.py", "open('data/typo.txt')")).kind == "exception"
        with pytest.raises(cs.CellFailed, match=r"a.txt was not copied .* the rule `data/`"):
            s.execute("open('data/a.txt')")
        s.upload("data")
        s.run(["cat", "data/a.txt"]).wait(PATIENCE)
    outside.unlink()
