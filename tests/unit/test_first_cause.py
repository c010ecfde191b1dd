import pytest

from clustersession.diagnosis.first_cause import Witness, first_cause, last_resort
from clustersession.model.status import WorkerStatus
from tests.unit.world import BUG, ECHO

DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
DOWNLOAD = (
    'Traceback (most recent call last):\n  File "data.py", line 3\n'
    "ConnectionResetError: [Errno 104] Connection reset by peer\n"
)


def ranks(*endings):
    return [
        Witness(rank, f"node-{rank}", WorkerStatus(rank, exit=exit, tail=tail))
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
    witnesses = ranks((1, ECHO), (1, ECHO + DURING + BUG))
    assert first_cause(witnesses) is None
    assert (last_resort(witnesses).kind, last_resort(witnesses).rank) == ("unknown", None)


def test_a_rank_that_finished_early_is_named():
    assert last_resort(ranks((1, ECHO), (0, ""))).rank == 1


def test_a_handled_error_is_not_blamed_for_a_later_exit():
    status = WorkerStatus(1, watched=True, exit=1, tail=BUG + "the loss diverged\n")
    diagnosis = first_cause([Witness(0, "node-0", status)])
    assert diagnosis.summary == "Rank 0 on node-0 exited with status 1."
    assert diagnosis.evidence.endswith("the loss diverged")
