"""Bad input gets one clear sentence, and changes nothing."""

from pathlib import Path

import pytest

import clustersession as cs


@pytest.fixture(scope="module")
def session(home):
    with cs.start(nodes=2, name="good", warm=False) as started:
        yield started


@pytest.mark.parametrize(
    ("mistake", "sentence"),
    [
        (lambda s: s.kill("node-7"), "has no node 'node-7'; its nodes are: node-0, node-1."),
        (lambda s: s.restart(1), "has no node '1'"),
        (lambda s: s.scale(-1), "must be a whole number, 0 or more, not -1."),
        (lambda s: s.scale(1.5), "must be a whole number"),
        (lambda s: s.scale(10**18), "The number of nodes can be at most 10,000, not"),
        (lambda s: s.run("train.py", ranks_per_node=10**9), "ranks_per_node can be at most"),
        (lambda s: s.logs(rank=2**63), "rank can be at most"),
        (lambda _: cs.start(nodes=10**18), "nodes can be at most"),
        (lambda s: s.scale(3, timeout="soon"), "timeout must be a length of time"),
        (lambda s: s.run("trian.py"), "trian.py; did you mean 'train.py'?"),
        (lambda s: s.run("train.py --epochs 3 --fast"), "its arguments go in args=[...]."),
        (lambda s: s.run("."), "Is a directory"),
        (lambda s: s.run("train.py", args="--fast"), "args must be a list"),
        (lambda s: s.run("nothing.here", module=True), "There is no module 'nothing.here'"),
        (lambda s: s.run(["no-such-program"]), "'no-such-program' was not found"),
        (lambda s: s.run([]), "nothing to run"),
        (lambda s: s.run("train.py", nodes=0), "nodes must be a whole number, 1 or more"),
        (lambda s: s.run("train.py", nodes=3), "needs 3 nodes, but session 'good' has 2"),
        (lambda s: s.run("train.py", nodes=(2, 1)), "from the fewest to the most"),
        (lambda s: s.run("train.py", runtime="dpp"), "There is no runtime 'dpp'"),
        (lambda s: s.run("train.py", python="python0"), "'python0' was not found"),
        (lambda s: s.run("train.py", env={"A=B": "1"}), "cannot be the name of"),
        (lambda s: s.job(), "has no jobs yet"),
        (lambda s: s.logs(grep="("), "not a regular expression"),
        (lambda _: cs.start(nodes=0), "nodes must be a whole number, 1 or more, not 0."),
        (lambda _: cs.start(ranks_per_node=0), "ranks_per_node must be a whole number"),
        (lambda _: cs.start(name="a/b"), "'a/b' cannot be a session's name"),
        (lambda _: cs.start(name=".."), "cannot be a session's name"),
        (lambda _: cs.start(3), "must be a provider"),
        (lambda _: cs.start(workdir="nowhere"), "is not a folder"),
        (lambda _: cs.attach("goood"), "There is no session 'goood'; did you mean 'good'?"),
    ],
)
def test_a_mistake_is_refused(session, mistake, sentence):
    Path("train.py").touch()
    before = len(session.events())
    with pytest.raises(cs.BadInput) as refusal:
        mistake(session)
    assert sentence in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert (len(session.events()), len(cs.sessions())) == (before, 1)
