import json
from pathlib import Path

import pytest

from clustersession.diagnosis.first_cause import (
    first_cause,
    is_plain_to_see,
    last_resort,
    of_lost_node,
)
from clustersession.diagnosis.outcomes import RankOutcome
from clustersession.diagnosis.rules import RULES, rule_for
from clustersession.model.status import WorkerStatus
from clustersession.model.vitals import Memory, Vitals
from tests.unit.world import BUG, ECHO

DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
DOWNLOAD = (
    'Traceback (most recent call last):\n  File "data.py", line 3\n'
    "ConnectionResetError: [Errno 104] Connection reset by peer\n"
)


def ranks(*endings):
    return [
        RankOutcome(rank, f"node-{rank}", WorkerStatus(rank, exit=exit, tail=tail))
        for rank, (exit, tail) in enumerate(endings)
    ]


@pytest.mark.parametrize(
    ("origin", "kind"),
    [
        ((1, BUG), "exception"),
        ((1, "".join(f"[rank1]: {line}\n" for line in BUG.splitlines())), "exception"),
        ((1, BUG + DURING + ECHO), "exception"),
        ((1, DOWNLOAD), "exception"),
        ((1, BUG.replace("KeyError", "ModuleNotFoundError")), "import_error"),
        ((-9, ""), "killed"),
        ((139, ""), "segfault"),
        ((3, "bad config"), "exit"),
    ],
)
def test_the_origin_is_told_from_an_earlier_echo(origin, kind):
    diagnosis = first_cause(ranks((1, ECHO), origin, (-6, "what(): Connection reset by peer")))
    assert (diagnosis.rank, diagnosis.kind) == (1, kind)


def test_with_only_echoes_nothing_is_guessed():
    outcomes = ranks((1, ECHO), (1, ECHO + DURING + BUG))
    assert first_cause(outcomes) is None
    found = last_resort(outcomes)
    assert (found.kind, found.rank, found.certainty) == ("unknown", 0, "unsure")
    assert "was the first to fail" in found.summary
    assert "Connection closed by peer" in found.summary


def test_a_rank_that_finished_early_is_named():
    assert last_resort(ranks((1, ECHO), (0, ""))).rank == 1


def test_a_handled_error_is_not_blamed_for_a_later_exit():
    status = WorkerStatus(1, exit=1, tail=BUG + "step 7\nthe loss diverged\n")
    diagnosis = first_cause([RankOutcome(0, "node-0", status)])
    assert (
        diagnosis.summary
        == "Rank 0 on node-0 exited with status 1, after writing 'the loss diverged'."
    )
    assert diagnosis.evidence.endswith("the loss diverged")


def raised(message):
    return f'Traceback (most recent call last):\n  File "train.py", line 1\n{message}\n'


TIMED_OUT = raised("RuntimeError: [gloo/unbound_buffer.cc:81] Timed out waiting 3000ms for recv")
# One or more for each rule.
SIGNS = [
    ("time_limit", "slurmstepd: error: *** JOB 5 ON a CANCELLED DUE TO TIME LIMIT ***"),
    ("preempted", "slurmstepd: error: *** JOB 5 ON a CANCELLED DUE TO JOB REQUEUE ***"),
    ("node_lost", "slurmstepd: error: *** JOB 5 ON a CANCELLED DUE TO NODE FAILURE ***"),
    ("host_oom", "slurmstepd: error: Detected 2 oom-kill event(s) in step 5.0 cgroup."),
    ("host_oom", "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 9 TiB"),
    ("unknown", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB"),
    ("exception", "RuntimeError: CUDA error: device-side assert triggered"),
    ("gpu_fault", "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
    ("gpu_oom", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
    ("shm_full", "RuntimeError: unable to write to file </torch_7_1>: No space left on device"),
    ("bus_error", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."),
    ("disk_full", "OSError: [Errno 122] Disk quota exceeded: 'last.pt'"),
    ("open_files", "OSError: [Errno 24] Too many open files"),
    ("port_in_use", "OSError: [Errno 98] Address already in use"),
    (
        "unused_parameters",
        "RuntimeError: Expected to have finished reduction in the prior iteration",
    ),
    ("collective_mismatch", "RuntimeError: DDP expects same model across all ranks"),
    ("duplicate_gpu", "RuntimeError: CUDA error: invalid device ordinal"),
    ("version_mismatch", "RuntimeError: The NVIDIA driver on your system is too old"),
    ("exception", "ValueError: When connecting to an existing cluster, x must not be provided"),
    ("import_error", "ImportError: libcuda.so.1: cannot open shared object file"),
    (
        "segfault",
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault.",
    ),
    ("segfault", "run.sh: line 2: 7 Illegal instruction"),
    ("exception", "BrokenPipeError: [Errno 32] Broken pipe"),
    ("killed", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
    ("network", "RuntimeError: [gloo] connect: Network is unreachable"),
    ("collective_timeout", "torch.distributed.DistStoreError: wait timeout after 600000ms"),
    ("unknown", "torch.distributed.DistNetworkError: Broken pipe"),
]


@pytest.mark.parametrize(("kind", "sign"), SIGNS)
def test_each_rule_knows_its_kind(kind, sign):
    outcomes = ranks((1, ECHO), (1, sign if sign.startswith("slurm") else raised(sign)))
    assert (first_cause(outcomes) or last_resort(outcomes)).kind == kind


def test_every_rule_has_a_sign_here():
    assert {rule_for(sign, "Errno" not in sign)[0] for _, sign in SIGNS} == set(RULES)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ((1, "CUDA out of memory, so the batch is halved\n" + BUG), "exception"),
        ((-9, "CUDA out of memory, so the batch is halved\n"), "killed"),
        ((-11, "UserWarning: No space left on device for the cache\n"), "segfault"),
        ((1, raised("ImportError: no apex") + DURING + BUG), "exception"),
        ((1, raised("ConnectionRefusedError: Connection refused")), "exception"),
        ((1, "NCCL WARN Duplicate GPU detected\n" + raised("NCCL error: x")), "duplicate_gpu"),
        ((135, "run.sh: line 3: 7 Bus error (core dumped)"), "bus_error"),
        ((-6, "what(): [enforce fail] op.preamble.length <= op.nbytes."), "collective_mismatch"),
    ],
)
def test_only_what_ended_a_rank_counts(ending, kind):
    assert first_cause(ranks((1, ECHO), ending)).kind == kind


def test_a_mismatch_is_blamed_on_the_minority():
    said = (
        "RuntimeError: Detected mismatch between collectives. Rank {} is running A, but Rank {} B"
    )
    pairs = ((0, 2), (1, 2), (2, 0))
    assert first_cause(ranks(*((1, raised(said.format(*pair))) for pair in pairs))).rank == 2


def test_time_outs_point_at_the_one_rank_that_had_none():
    one_left, all_alike = ranks((1, TIMED_OUT), (None, "")), ranks((1, TIMED_OUT), (1, TIMED_OUT))
    assert is_plain_to_see(one_left)
    assert (last_resort(one_left).rank, last_resort(all_alike).rank) == (1, None)


def test_memory_is_blamed_only_on_the_kernels_word():
    memory = Memory(int(31.8 * 2**30), 32 * 2**30, 240)
    echoes = ranks(*[(1, ECHO)] * 7)

    def cause(oom_killed):
        status = WorkerStatus(9, exit=-9, vitals=Vitals(memory=memory, oom_killed=oom_killed))
        return first_cause([*echoes, RankOutcome(7, "node-2", status)])

    assert cause(False).kind == "killed"
    assert cause(True).summary == (
        "Rank 7 on node-2 was killed for using too much memory (31.8 of 32 GiB, rising for 4 min). "
        "The other 7 ranks only lost their peer."
    )


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("its Slurm job 5 was preempted", "preempted"),
        ("its Slurm job 5 reached its time limit", "time_limit"),
        ("its Slurm job 5 ran out of memory", "host_oom"),
        ("its agent died of SIGKILL", "node_lost"),
    ],
)
def test_a_lost_node_has_the_providers_kind(reason, kind):
    assert of_lost_node("node-1", 1, f"node-1 was lost: {reason}.", 2).kind == kind


# Synthetic and model-labelled: what GPUs, Slurm and other stacks write, which no test can cause.
LOGS = json.loads(Path(__file__).with_name("native_logs.json").read_text())


@pytest.mark.parametrize("case", LOGS, ids=[case["id"] for case in LOGS])
def test_a_log_of_native_code_has_its_label(case):
    outcomes = ranks(*((part["exit"], part["stderr"]) for part in case["ranks"]))
    outcomes.sort(key=lambda outcome: case["ranks"][outcome.rank]["delay"])
    found = first_cause(outcomes) or last_resort(outcomes)
    assert (found.kind, found.rank) == (case["kind"], case["first_rank"])


def test_words_from_long_before_an_exit_are_not_its_cause():
    status = WorkerStatus(1, exit=-15, tail=BUG, vitals=Vitals(stderr_is_stale=True))
    assert first_cause([RankOutcome(0, "node-0", status)]).kind == "killed"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (raised("ConnectionResetError: [Errno 104] x").replace("train", "ray-x/gloo"), "exception"),
        (raised("FileNotFoundError: [Errno 2] No such file: 'Bus error/oom_kill'"), "exception"),
        (raised("ValueError: the label 'CUDA out of memory' is unknown"), "exception"),
        (raised("RuntimeError: the oom-killer's test has failed"), "exception"),
        (raised("    assert 'Too many open files' not in log\nAssertionError"), "exception"),
    ],
)
def test_words_in_paths_source_and_the_users_messages_decide_nothing(text, kind):
    found = first_cause(ranks((1, ECHO), (1, text)))
    assert (found.rank, found.kind) == (1, kind)


@pytest.mark.parametrize(
    ("free", "kind", "certainty"),
    [
        (60 << 20, "shm_full", "likely"),
        (8 << 30, "bus_error", "likely"),
        (None, "bus_error", "unsure"),
    ],
)
def test_a_bus_error_is_checked_against_the_room_in_shared_memory(free, kind, certainty):
    status = WorkerStatus(1, exit=-7, vitals=Vitals(shm_free=free))
    found = first_cause([RankOutcome(0, "node-0", status)])
    assert (found.kind, found.certainty) == (kind, certainty)


def test_a_worker_of_ray_that_died_is_not_taken_for_a_known_cause():
    text = raised("ray.exceptions.WorkerCrashedError: The worker died unexpectedly")
    found = first_cause(ranks((1, text)))
    assert (found.kind, found.certainty) == ("exception", "unsure")
