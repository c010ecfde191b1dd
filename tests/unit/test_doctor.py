from dataclasses import replace

from clustersession.diagnosis.doctor import with_problems
from clustersession.model.checkup import NodeEnvironment, NodeReport
from clustersession.transport.remote.checkup import logout_hazards

USUAL = NodeEnvironment("/bin/python", "3.11.2", {"torch": "2.10.0"}, 64 << 30, 65536, None, 0.1)


def problems(gpus=4, **changes):
    odd = NodeReport("node-0", "g0", 8, gpus, "ib0", "", (), replace(USUAL, **changes))
    others = [replace(odd, node=f"node-{n}", gpus=4, environment=USUAL) for n in (1, 2)]
    first, *rest = with_problems([odd, *others])
    assert [report.problems for report in rest] == [(), ()]
    return " ".join(first.problems)


def test_small_differences_are_no_problem():
    assert problems(python="3.11.9", shared_memory=(64 << 30) - 5000, clock=-0.4) == ""


def test_the_odd_one_out_is_named():
    assert problems(gpus=3) == "node-0 (g0) has 3 GPUs, and 2 other nodes 4 GPUs."
    assert "has torch 2.11.1, and 2 other nodes torch 2.10.0" in problems(
        packages={"torch": "2.11.1"}
    )
    assert "clock that is 90 s behind" in problems(clock=-90)
    assert "only 64 MiB in /dev/shm" in problems(shared_memory=64 << 20)
    assert "too little for InfiniBand" in problems(locked_memory=65536)
    assert "logind ends its ranks" in problems(logout=("KillUserProcesses",))


def test_locked_memory_matters_wherever_there_is_an_rdma_device():
    def problems_with(has_rdma):
        environment = replace(USUAL, locked_memory=65536, has_rdma=has_rdma)
        return with_problems([NodeReport("node-0", "g0", 8, 4, "eth0", "", (), environment)])[0]

    assert problems_with(has_rdma=False).problems == ()
    assert "too little for InfiniBand or EFA" in problems_with(has_rdma=True).problems[0]


def test_loginds_settings_are_read_with_their_defaults_and_overrides(tmp_path):
    assert logout_hazards(tmp_path) == ("RemoveIPC",)
    (etc := tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (etc.parent / "logind.conf").write_text("[Login]\n#RemoveIPC=yes\nKillUserProcesses=yes\n")
    (etc / "site.conf").write_text("[Login]\nRemoveIPC = no\n")
    assert logout_hazards(tmp_path) == ("KillUserProcesses",)
