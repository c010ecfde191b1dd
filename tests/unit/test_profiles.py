"""Files and settings as people write them."""

from pathlib import Path

import pytest

import clustersession as cs
from clustersession.api.specs import with_given
from clustersession.client import profiles
from clustersession.providers.hostlists import expand

BIG = """
[profiles.big]  # for the large runs
provider = "slurm"
time = "2h"
memory = "64G"
gpus = "a100:4"
nodes = 3
env = { A = 1, B = "2" }
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/deep").mkdir(parents=True)
    (tmp_path / "config/clustersession").mkdir(parents=True)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("CLUSTERSESSION_HOME", raising=False)
    monkeypatch.chdir(tmp_path / "project/deep")
    return tmp_path / "project" / profiles.FILE


@pytest.mark.parametrize(
    "data",
    [
        BIG.encode(),
        BIG.replace("\n", "\r\n").encode("utf-8-sig"),
        BIG.encode("utf-16"),
        BIG.replace('"2h"', '"02:00:00"').replace("64G", "64GB").encode(),
        BIG.replace('"2h"', "02:00:00").replace("64G", "64 GiB").encode(),
        BIG.replace('"2h"', "120").replace('"64G"', "65536").replace("profiles.", "").encode(),
    ],
)
def test_a_profile_reads_the_same_however_it_was_saved(project, data):
    project.write_bytes(data)
    slurm, arguments = profiles.resolve("big", {})
    assert (slurm.time, slurm.memory, slurm.gpus) == ("0-02:00:00", "65536M", "a100:4")
    assert arguments == {"nodes": 3, "env": {"A": 1, "B": "2"}}


def test_arguments_come_before_the_project_and_that_before_the_user(project, tmp_path):
    project.write_text(BIG)
    own = BIG.replace("2h", "9h") + '[mine]\nprovider = "ssh"\nhosts = "pool"'
    (tmp_path / "config/clustersession" / profiles.FILE).write_text(own)
    (tmp_path / "config/clustersession/pool").write_text("a\nb\n")
    slurm, arguments = profiles.resolve("big", {"gpus": "1"})
    assert (slurm.time, slurm.gpus) == ("0-02:00:00", 1)
    merged = with_given(arguments, {"nodes": None, "env": {"B": 3}, "warm": False})
    assert merged == {"nodes": 3, "env": {"A": "1", "B": "3"}, "warm": False}
    assert profiles.resolve("mine", {})[0].hosts == ["a", "b"]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("memory", "memroy", "'memroy' is not a setting .* did you mean 'memory'"),
        ("nodes", "node", "did you mean 'nodes'"),
        ("provider", "provder", "did you mean 'provider'"),
        ("big]", "bigg]", "no profile or provider 'big'; did you mean 'bigg'"),
        ("profiles.", "profils.", r"must be \[profiles.NAME\]"),
        ("memory", "qos", "It has: partition, .*options"),
        ('"2h"', "2h", "not valid TOML.*line 4"),
        ('"2h"', '"soon"', "Profile 'big' in .*: time must be a length of time"),
        ("= 3", '= "3"', "nodes must be a whole number"),
        ('"slurm"', '"ssh"', "'time' is not a setting of the ssh provider"),
    ],
)
def test_a_mistake_is_named(project, right, wrong, words):
    project.write_text(BIG.replace(right, wrong))
    with pytest.raises(cs.BadInput, match=words):
        cs.start("big")


def test_hostlists_keep_their_padding():
    assert expand("b04-[09-10]") == ["b04-09", "b04-10"]
    assert expand("a,b[001,003], c") == ["a", "b001", "b003", "c"]
    assert expand("r[0-1]_b[0-1]") == ["r0_b0", "r0_b1", "r1_b0", "r1_b1"]


def test_a_host_file_may_have_comments_slots_and_repeats():
    text = "# the rack\r\ngpu1 slots=8 max_slots = 8\r\n\r\n  me@gpu[2-3]  # new\r\ngpu1\r\n"
    Path("hostfile").write_bytes(text.encode("utf-8-sig"))
    assert cs.SSH("hostfile").hosts == ["gpu1", "me@gpu2", "me@gpu3"]


@pytest.mark.parametrize(
    "text",
    [
        "n1:4\nn2:4",
        "n1 4 all.q@n1 UNDEFINED\nn2 slots 4",
        "host,slots\nn1,4\nn2,4",
        "[gpu]\nn1 slots=4,n2 slots=4",
    ],
)
def test_other_launchers_host_files_read_the_same(text):
    Path("hosts").write_text(text)
    assert cs.SSH("hosts").hosts == ["n1", "n2"]


def test_a_host_file_drops_nothing_that_matters():
    Path("hosts").write_text("10.0.0.1 n1 n1.example\nn2:2222")
    assert cs.SSH("hosts").hosts == ["10.0.0.1", "n2:2222"]
    Path("hosts").write_text("n1 port=2222")
    with pytest.raises(cs.BadInput, match="line 1: port would be ignored"):
        cs.SSH("hosts")


@pytest.mark.parametrize(
    "hosts", ["hostfile", "n[1-", "n[4-1]", "-oProxyCommand=x", [], "a;b", "./none", 4]
)
def test_what_cannot_be_hosts_is_refused(hosts):
    with pytest.raises(cs.BadInput):
        cs.SSH(hosts)


@pytest.mark.parametrize(
    ("time", "sent"),
    [(30, "0-00:30:00"), ("5:30", "0-00:05:30"), ("1-12", "1-12:00:00"), ("36h", "1-12:00:00")],
)
def test_slurms_own_forms_of_time_mean_what_they_mean_to_slurm(time, sent):
    assert cs.Slurm(time=time).time == sent
