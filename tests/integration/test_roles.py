"""One program in named roles, on local nodes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.engines import python_27
from tests.integration.helpers import FOREVER, PATIENCE, printed, ranks_when, write
from tests.isolation import is_running, until

# The server opens its port when `open` appears. A worker that finds it closed fails.
SERVICE = """
import os, socket, sys, time
role, port, servers = sys.argv[1:]
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
if role == "ps":
    print("loading")
    wait_for("open")
    server = socket.socket()
    server.bind(("", int(port)))
    server.listen()
    wait_for("crash-" + os.environ["CLUSTERSESSION_ATTEMPT"])
    os._exit(3)
for address in servers.split(","):
    socket.create_connection(address.split(":")).close()
print("connected in attempt", os.environ["CLUSTERSESSION_ATTEMPT"])
wait_for("stop")
"""


@pytest.fixture(scope="module")
def _nodes(home):
    with cs.start(cs.Local(gpus=0), nodes=3, warm=False, name="roles") as session:
        yield session


@pytest.fixture
def s(_nodes):
    _nodes.scale(3, timeout=PATIENCE)
    yield _nodes
    for job in _nodes.jobs():
        job.cancel(timeout=PATIENCE)


def serve(s, **options):
    roles = cs.Roles(ps=1, worker=1, order=["ps", "worker"], **options)
    return s.run(write("s.py", SERVICE), runtime=roles, args=["{role}", "{port}", "{ps_hosts}"])


def test_placeholders_are_filled_and_other_braces_pass(s):
    def look(number, *words):
        return number, words, json.loads(os.environ["TF_CONFIG"]), os.environ["WHO"]

    others = '{"a": {b}} {} {0} {chief_hosts} { role }'
    args = [7, "{role}:{index}", "{ps_hosts}", "{worker_hosts}", "{host}:{port}", others]
    roles = cs.Roles(ps=2, worker=2, servers=[])
    results = s.run(look, runtime=roles, args=args, env={"WHO": "{role}"}).wait(PATIENCE)
    own = [words[3] for _, words, _, _ in results]
    assert len(set(own)) == 4
    cluster = {"ps": own[:2], "worker": own[2:]}
    for at, (role, index) in enumerate([("ps", 0), ("ps", 1), ("worker", 0), ("worker", 1)]):
        words = (f"{role}:{index}", ",".join(own[:2]), ",".join(own[2:]), own[at], others)
        config = {"cluster": cluster, "task": {"type": role, "index": index}}
        assert results[at] == (7, words, config, role)


def test_workers_start_when_the_server_listens_and_their_end_stops_it(s):
    job = serve(s)
    job.wait_for(log="loading", timeout=PATIENCE)
    until(lambda: job.state == "waiting")
    assert list(s.ranks().role) == ["ps/0"]
    server = s.ranks().pid[0]
    Path("open").touch()
    job.wait_for(log="connected", timeout=PATIENCE)
    until(lambda: set(s.metrics().query(f"job == {job.id}").role) == {"ps/0", "worker/0"})
    Path("stop").touch()
    job.wait(PATIENCE)
    assert not is_running(server)
    assert job.attempt == 1  # though one node had nothing to do
    assert sorted(job.logs().role) == ["ps/0", "worker/0"]


def test_a_dead_server_restarts_the_job(s):
    Path("open").touch()
    job = serve(s)
    job.wait_for(log="connected in attempt 1", timeout=PATIENCE)
    Path("crash-1").touch()
    job.wait_for(log="connected in attempt 2", timeout=PATIENCE)
    assert job.why().summary.startswith("ps/0 on node-")
    os.kill(s.ranks().pid[0], signal.SIGKILL)
    job.wait_for(log="connected in attempt 3", timeout=PATIENCE)
    s.kill(s.ranks().node[0], timeout=PATIENCE)
    job.wait_for(log="connected in attempt 4", timeout=PATIENCE)


def test_a_server_that_never_gets_ready_fails_the_job(s):
    with pytest.raises(cs.JobFailed, match=r"ps/0 .* did not listen on its port \(\d+\) within"):
        serve(s, ready_timeout=0.2).wait(PATIENCE)
    roles = cs.Roles(ps=1, worker=1, order=["ps", "worker"], ready={"ps": "up"})
    with pytest.raises(cs.JobFailed, match="exited, and did not print a line that matches 'up'"):
        s.run(["true"], runtime=roles).wait(PATIENCE)
    job = s.run(["false"], runtime=roles)
    with pytest.raises(cs.JobFailed, match=r"ps/0 .* exited with status 1"):
        job.wait(PATIENCE)
    assert job.attempt == 1


def test_scratch_is_shared_empty_and_new_for_each_attempt(s):
    script = 'test -d "$0" && echo "$0" $(ls -A "$0") && touch "$0/$1" && exec sleep 600'
    roles = cs.Roles(a=1, worker="auto", order=["a", "worker"], ready={"a": "never|scratch"})
    job = s.run(["sh", "-c", script, "{scratch}", "{role}"], runtime=roles)
    assert list(ranks_when(s, 4).role) == ["a/0", "worker/0", "worker/1", "worker/2"]
    until(lambda: len(printed(job)) == 4)
    [first] = printed(job, rank=0)
    until(lambda: sorted(os.listdir(first)) == ["a", "worker"])
    s.kill(s.nodes().node[2], timeout=PATIENCE)
    ranks_when(s, 3, attempt=2)
    second = until(lambda: printed(job, rank=0)[1:])[0]
    assert second != first
    assert second.endswith("/scratch")  # with no file listed after it
    job.cancel(timeout=PATIENCE)
    until(lambda: not list(Path().glob(".scratch*")))


def test_each_process_gets_its_own_glog_files_from_a_common_folder(s):
    write("logs/old.INFO", "of an earlier run\n")
    script = """
        name=logs/train.$(hostname).me.log.INFO.20250101-120000.$$
        echo "I0101 $0 is up" > $name; ln -sf ../$name logs/train.INFO
        while [ $0 = ps ]; do sleep 1; done
        printf "I0101 $0 is done" >> $name
    """
    order = {"order": ["ps", "worker"], "ready": {"ps": "ps is up$"}}
    roles = cs.Roles(ps=1, worker=1, logs="logs/*.INFO*", **order)
    job = s.run(["sh", "-c", script, "{role}"], runtime=roles)
    job.wait(PATIENCE)
    logs = job.logs(grep="I0101|earlier").sort_values("role", kind="stable")
    assert logs[["role", "text"]].to_numpy().tolist() == [
        ["ps/0", "I0101 ps is up"],
        ["worker/0", "I0101 worker is up"],
        ["worker/0", "I0101 worker is done"],
    ]


@pytest.mark.parametrize("python", [python_27, lambda: Path(sys.executable).resolve()])
def test_another_python_runs_none_of_our_code(s, python):
    script = write(
        "old.py", "import sys; print(sys.argv[1] + str('clustersession' in sys.modules))"
    )
    link = Path("python")
    link.symlink_to(python())
    job = s.run(script, runtime=cs.Roles(worker=1), args=["{role} "], python=link.absolute())
    job.wait(PATIENCE)
    assert printed(job) == ["worker False"]


def test_a_chief_decides_alone(s):
    roles = cs.Roles(chief=1, worker=1, ps=1)
    s.run(["sh", "-c", '[ {role} = chief ] || exec "$@"', "sh", *FOREVER], runtime=roles).wait(60)


def test_the_command_line_takes_roles(s):
    def cli(*words):
        argv = [sys.executable, "-m", "clustersession", "run", "--session", "roles", *words]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    Path("open").touch()
    Path("stop").touch()
    program = [write("s.py", SERVICE), "{role}", "{port}", "{ps_hosts}"]
    done = cli("--runtime", "ps=1,worker=2", "--order", "ps,worker", *program)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\[worker/1 node-\d+\] connected in attempt 1", done.stdout)
    assert "--order is for roles" in cli("--order", "ps", *program).stderr
    assert "count of the role 'ps'" in cli("--runtime", "ps=two", *program).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs roles and their counts"),
        ({"worker": -1}, "count of the role 'worker'"),
        ({"ps": 2}, "no server"),
        ({"a/b": 1}, "cannot be a role's name"),
        ({"worker": 1, "order": ["ps"]}, "order names 'ps', but the roles are: worker"),
        ({"worker": 1, "ready": {"worker": "("}}, "not a regular expression"),
        ({"worker": 1, "ready": "up"}, "ready must be a dict"),
    ],
)
def test_bad_roles_are_refused(arguments, words):
    with pytest.raises(cs.BadInput, match=words):
        cs.Roles(**arguments)


def test_a_bad_runtime_or_argument_is_refused(s):
    for runtime in ("roles", {"ps": 1}, cs.Roles):
        with pytest.raises(cs.BadInput, match=r"such as Roles\(ps=2, worker=2\)"):
            s.run(FOREVER, runtime=runtime)
    with pytest.raises(cs.BadInput, match="Only strings can follow"):
        s.run(print, runtime=cs.Roles(worker=1), args=["{role}", 1])


def test_a_chatty_server_hides_no_hang_and_logs_are_chosen_by_role(light):
    serve = 'n=0; while [ {role} = ps ]; do echo "served $((n += 1))"; sleep 0.2; done; sleep 600'
    roles = cs.Roles(ps=1, worker=1, order="ps", ready={"ps": "served"})
    job = light.run(["sh", "-c", serve], runtime=roles, hang_timeout=3, max_restarts=0)
    with pytest.raises(cs.JobFailed, match="No progress"):
        job.wait(PATIENCE)
    assert (
        len(job.logs(role="ps")) == len(job.logs(role="ps/0")) > len(job.logs(role="worker")) == 0
    )
