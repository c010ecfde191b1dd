import math
from dataclasses import replace

import pytest

from clustersession.client.floods import FloodGate, folded
from clustersession.client.logs import Line
from clustersession.diagnosis.concerns import Concerns
from clustersession.diagnosis.hangs import HangWatch
from clustersession.diagnosis.secrets import Redactor
from clustersession.diagnosis.stragglers import StragglerWatch
from clustersession.frontends.jupyter.views.folding import LineFolder
from clustersession.model.frames import Frame
from clustersession.model.metrics import Load
from clustersession.model.records import Report
from clustersession.model.snapshot import RankView
from clustersession.model.stacks import Stack
from clustersession.model.status import Split

REDUCING = Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce")


def waiting(rank, collectives=5):
    return Stack(rank, "", (Frame("/w/train.py", 7, "main"), REDUCING), collectives, node="node-0")


def at(rank, line):
    return Stack(rank, "", (Frame("/w/data.py", line, "load"),), 4, node="node-1")


def first_alarm(stacks, line=lambda _: None, busy=(), timeout=None, printer=1):
    """Its second and its diagnosis, within ten minutes. `stacks` and `line` take the second."""
    watch = HangWatch(0, timeout)
    for now in range(600):
        if text := line(now):
            watch.heard(printer, text.split("\n"), now)
        if watch.wants_stacks(now) and (hang := watch.saw(stacks(now), set(busy), now)):
            return now, hang
    return None


def test_the_rank_that_the_others_wait_for_is_named_with_its_line():
    second, hang = first_alarm(lambda _: [waiting(0), waiting(1), at(2, 41), waiting(3)])
    assert (second, hang.rank, hang.node) == (15, 2, "node-1")
    assert "3 ranks wait in all_reduce at train.py:7; rank 2 is at data.py:41." in hang.summary


@pytest.mark.parametrize(
    "healthy",
    [
        {"stacks": lambda now: [waiting(0, now), waiting(1, now)]},
        {"stacks": lambda now: [waiting(0), at(1, now)]},
        {"stacks": lambda _: [at(0, 1), at(1, 1)], "busy": (0, 1)},
        {"stacks": lambda _: [waiting(0), at(1, 1)], "line": lambda now: f"image {now}"},
        {"stacks": lambda _: [at(0, 1)], "line": lambda now: f"step {now} wait 0.1"},
        {"stacks": lambda now: [at(0, now)], "timeout": 5},
        {"stacks": lambda _: [at(0, 1)], "line": lambda now: f"shard {now}/900, please wait"},
        {"stacks": lambda _: [at(0, 1)], "line": lambda now: now % 50 == 0 and f"part {now}"},
    ],
    ids=["collectives", "moving", "computing", "printing", "steps", "lines", "shards", "slow"],
)
def test_a_job_that_gets_on_in_any_way_has_no_hang(healthy):
    assert first_alarm(**healthy) is None


def test_one_waiting_message_for_ever_is_a_hang():
    _, hang = first_alarm(lambda _: [at(0, 1)], lambda now: f"12:00:07 waiting {now} s for a peer")
    assert "It only repeats" in hang.summary


def test_a_thread_that_prints_hides_no_hang():
    _, hang = first_alarm(lambda _: [waiting(0), at(1, 1)], lambda now: f"{now} MB", printer=0)
    assert (hang.rank, "repeats" in hang.summary) == (1, False)


def test_a_rank_that_computes_while_the_others_wait_gets_more_time():
    assert first_alarm(lambda _: [waiting(0), at(1, 1)], busy=[1])[0] == 60


def test_a_rank_that_moves_about_in_its_evaluation_gets_ten_minutes():
    assert first_alarm(lambda now: [waiting(0), at(1, now // 5 % 2)], busy=[1]) is None


def test_a_rank_that_reads_much_is_not_hung():
    assert first_alarm(lambda now: [waiting(0), replace(at(1, 1), bytes_moved=now << 20)]) is None


def test_the_first_rank_with_a_nan_is_named_though_it_is_heard_last():
    concerns = Concerns()
    for rank, step in ((0, 6), (1, 5), (2, 6)):
        concerns.reported(Report(0, 1, step, rank, 3, {"grad_norm": math.nan}))
    assert "Rank 1 reports a grad_norm of nan at step 5" in concerns.current["not_finite"]


def test_of_two_ranks_under_mpi_the_one_that_does_not_spin_is_named():
    assert first_alarm(lambda _: [at(0, 1), at(1, 2)], busy=[0])[1].rank == 1


def test_a_timeout_counts_even_for_a_busy_job():
    assert first_alarm(lambda _: [at(0, 1)], busy=[0], timeout=6)[0] == 6


def verdicts(splits, seconds=20):
    watch = StragglerWatch(0)
    for tick in range(10 * seconds):
        for rank, split in enumerate(splits(tick / 10)):
            watch.add(rank, split)
        watch.review({rank: f"node-{rank}" for rank in range(3)}, tick / 10)
        yield watch.diagnosis


def test_only_a_persistently_slow_rank_is_a_straggler_and_only_while_it_is():
    quick, slow, even = Split(0, 0.02, 0.08), Split(0.08, 0.02, 0), Split(0, 0.02, 0.001)
    found = list(verdicts(lambda now: [quick, slow, quick] if now < 10 else [even] * 3))
    assert (found[90].rank, found[-1]) == (1, None)
    assert "80 ms a step loading its data" in found[90].summary
    assert not any(verdicts(lambda now: [slow if r == now // 3 % 3 else quick for r in range(3)]))
    assert not any(verdicts(lambda _: [Split(0, 0.001, 0.004)] * 2 + [Split(0, 0.005, 0)]))


def test_concerns_last_as_long_as_their_cause():
    concerns = Concerns()

    def after(now, gpu_percent, loss):
        concerns.reported(Report(now, 1, now, 0, 1, {"loss": loss}))
        rank = RankView(1, 1, 0, "node-0", 7, "running", False, load=Load(gpu_percent=gpu_percent))
        concerns.review([rank], now)
        return set(concerns.current)

    assert after(0, 0, 1.0) == after(100, 0, 1.0) == set()
    assert after(130, 0, math.nan) == {"gpu_idle", "not_finite"}
    assert after(131, 80, 1.0) == after(999, None, 1.0) == set()


def lines(*texts):
    return [Line(n / 100, 1, 1, "node-0", 0, "stderr", text) for n, text in enumerate(texts)]


FLOOD = lines("begin", *(f"[10:00:{n % 60}] peer 10.0.0.{n} is slow today" for n in range(500)))


def test_a_flood_is_one_line_with_its_count_in_each_view():
    latest = "[10:00:19] peer 10.0.0.499 is slow today"
    assert [line.text for line in folded(FLOOD)] == ["begin", f"{latest}  [500 such lines]"]
    assert [(row.text, row.repeats) for row in LineFolder().add(FLOOD)] == [
        ("begin", 1),
        (latest, 500),
    ]
    gate = FloodGate()
    shown = gate.let_through(FLOOD[:200], 0) + gate.let_through(FLOOD[200:], 1) + gate.sum_up()
    assert [line.text for line in shown] == ["begin", FLOOD[1].text, f"{latest}  [499 such lines]"]


@pytest.mark.parametrize(
    "text", ["step {} has a loss of 0.3", "[{}, 2, 3]", "line {}", "iter {} wait 0.1"]
)
def test_progress_and_figures_are_never_folded(text):
    assert len(folded(lines(*map(text.format, range(500))))) == 500


@pytest.mark.parametrize(
    "text",
    [
        "logged in with s3cr3t-from-env",
        "HF_TOKEN=s3cr3t",
        "SECRET_KEY_BASE=s3cr3t",
        "Authorization: token s3cr3t",
        'password: "open s3cr3t"',
        "{'db_password': 's3cr3t'}",
        "train.py --wandb-api-key s3cr3t --epochs 3",
        "Authorization: Bearer s3cr3t0123456789",
        "git clone https://me:s3cr3t@example.org/x",
        "using hf_s3cr3t0123456789abcdefgh",
        "-----BEGIN OPENSSH PRIVATE KEY-----\ns3cr3t\n-----END OPENSSH PRIVATE KEY-----",
    ],
)
def test_secrets_are_hidden(text):
    assert "s3cr3t" not in Redactor({"ANY": "s3cr3t-from-env"}, {})(text)


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        ("s3cr3t99", "s3cr3t99"),
        ("/s3cr3tAbCdEfGh0123456789", "/s3cr3tAbCdEfGh0123456789"),
        ("back\\s3cr3t", "KeyError: 'back\\\\s3cr3t'"),
        ("p@ss/s3cr3t", "GET /?p=p%40ss%2Fs3cr3t"),
        ("first line\nthe s3cr3t line", "the s3cr3t line"),
        ("0123456789-s3cr3t-and-more", "0123456789-s3cr3t-a..."),
    ],
)
def test_a_given_value_is_hidden_in_the_forms_that_programs_print(value, printed):
    assert "s3cr3t" not in Redactor({"ANY": value}, {})(printed)


def test_what_is_no_secret_stays():
    text = "KeyError: 'caption' after 512 tokens: /data/train"
    assert Redactor({"DATA": "/data/train", "SEED": "512"}, {})(text) == text
