import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import clustersession as cs
from clustersession.providers.ssh.connections import Connections
from tests.cluster.bed import FOLDER, HOSTS, bed, logins, output
from tests.integration.helpers import PATIENCE, controller_pid, messages, printed, write
from tests.isolation import until


def names_seen(hosts, config=None, **options):
    with cs.start(cs.SSH(hosts, config=config), nodes=len(hosts), warm=False, **options) as s:
        job = s.run(["uname", "-n"])
        job.wait(PATIENCE)
        return sorted(printed(job))


def test_odd_shells_noise_jumps_and_strict_servers_make_no_difference():
    hosts = ["tcsh-n1", "noisy-n2", "strict-n3", "far"]
    assert names_seen(hosts, setup="export A='b c' && echo \"$A\" 2>&1") == HOSTS


def test_keys_and_known_hosts_need_no_ssh_process():
    with cs.start(cs.SSH(["n2", "far"]), nodes=2, warm=False) as s:
        assert psutil.Process(controller_pid(s)).children() == []
        assert "ssh -S" not in output("ps", "-e", "-o", "args")


def test_a_config_that_only_openssh_can_read_works():
    config = write(
        "config",
        f"""
        Host odd   # a trailing comment
            HostName n2
            ConnectTimeout 1m
            IdentityFile /no/such/key
            IdentityFile {FOLDER}/keys/client
            UserKnownHostsFile {Path.cwd()}/learned
            StrictHostKeyChecking accept-new
        Host piped
            HostName n3
            ProxyCommand ssh -W %h:%p n1
        Host url
            HostName n4
            Port 2222
            ProxyJump ssh://root@n1:22
        Host *
            IdentityFile {FOLDER}/keys/client
            UserKnownHostsFile {FOLDER}/known_hosts
        """,
    )
    assert names_seen(["odd", "piped", "url"], config) == ["n2", "n3", "n4"]
    assert "ssh-ed25519" in Path("learned").read_text()


def test_a_key_in_an_agent_is_used(monkeypatch):
    config = write("config", f"Host n2\n  UserKnownHostsFile {FOLDER}/known_hosts\n  BatchMode yes")
    with subprocess.Popen(["ssh-agent", "-D", "-a", "/run/local/agent"]) as agent:
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", "/run/local/agent")
            until(Path("/run/local/agent").exists)
            output("ssh-add", FOLDER / "keys/client")
            assert names_seen(["n2"], config) == ["n2"]
        finally:
            agent.terminate()


@pytest.mark.parametrize("host", ["stranger-n2", "impostor-n2", "nowhere"])
def test_a_host_key_that_is_unknown_or_changed_is_refused(host):
    lines = (
        f"Host nowhere\n HostName n2\n UserKnownHostsFile none\n IdentityFile {FOLDER}/keys/client"
    )
    config = write("config", f"{lines}\n BatchMode yes\nHost *\nInclude {FOLDER}/ssh_config")
    with pytest.raises(cs.ClusterError, match=f"{host}: .*Host key verification failed"):
        cs.start(cs.SSH([host], config=config))


@pytest.mark.parametrize(
    ("alias", "answer"), [("locked", "open sesame"), ("password", "sesame"), ("guarded", "123456")]
)
def test_a_prompt_reaches_the_person_once_for_all_hosts(person, alias, answer):
    person.answer = answer
    with cs.start(cs.SSH(f"{alias}-n[2-4]"), nodes=2, warm=False) as s:
        s.scale(3, timeout=PATIENCE)
        s.restart("node-0", timeout=PATIENCE)
        os.kill(controller_pid(s), 9)
        s.run(["true"]).wait(PATIENCE)
    assert len(person.asked) == 1
    stored = b"".join(p.read_bytes() for p in Path(".home").rglob("*") if p.is_file())
    assert answer.encode() not in stored


@pytest.mark.parametrize("alias", ["twofactor", "password"])
def test_a_refused_answer_is_never_tried_again(person, alias):
    before, person.answer = sum(logins("Failed", host) for host in HOSTS), "wrong"
    with pytest.raises(cs.ClusterError, match=r"Permission denied|refused"):
        cs.start(cs.SSH(f"{alias}-n[1-4]"), nodes=3)
    assert len(person.asked) == 1
    assert sum(logins("Failed", host) for host in HOSTS) == before + 1


def test_a_prompt_that_nobody_can_see_is_an_error_and_no_hang():
    up = [sys.executable, "-m", "clustersession", "up", "--hosts", "twofactor-n2"]
    done = subprocess.run(up, capture_output=True, text=True, start_new_session=True, check=False)
    assert done.returncode == 1
    assert "Verification code:', and nobody was there to answer" in done.stderr


def test_the_users_own_master_is_used_and_left_alone(person):
    config = write("config", f"ControlPath /run/local/master-%h\nInclude {FOLDER}/ssh_config")
    write("askpass", "#!/bin/sh\necho 123456").chmod(0o700)
    env = {**os.environ, "SSH_ASKPASS": f"{Path.cwd()}/askpass", "SSH_ASKPASS_REQUIRE": "force"}
    subprocess.run(["ssh", "-F", config, "-MfN", "twofactor-n2"], env=env, check=True)
    try:
        assert names_seen(["twofactor-n2"], config) == ["n2"]
        assert person.asked == []
    finally:
        output("ssh", "-F", config, "-O", "exit", "twofactor-n2")


def test_a_server_with_too_many_handshakes_is_tried_again():
    log = FOLDER / "log/n2.sshd"
    dropped = log.read_text().count("past MaxStartups")
    with ThreadPoolExecutor() as pool:
        with socket.create_connection(("n2", 2200)) as crowd:
            crowd.recv(1)
            seen = pool.submit(names_seen, ["strict-n2"])
            until(lambda: log.read_text().count("past MaxStartups") > dropped)
        assert seen.result() == ["n2"]


def test_the_pool_passes_over_a_dead_host_and_waits_for_one_that_has_answered_before():
    bed("crash", "n1")
    with cs.start(cs.SSH("n[1-3]"), nodes=2, warm=False) as s:
        assert sorted(s.nodes().host) == ["n2", "n3"]
        assert "n1 was passed over: cannot connect" in messages(s, "host_skipped")[0]
        with pytest.raises(cs.BadInput, match="the pool has 3 hosts"):
            s.scale(4)
        bed("crash", "n2")
        until(lambda: s.nodes().detail.str.contains("no free host answers").any())
        bed("boot", "n2")
        until(lambda: s.state == "ready")
        assert sorted(s.nodes().host) == ["n2", "n3"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"python": "/no/such/python"},
            r"\(n2\) could not start: it has no /no/such/python. Pass python=",
        ),
        ({"setup": "module load cuda"}, "module: command not found; setup failed"),
        ({"network": "eth7"}, "has no network 'eth7', only lo .* eth0"),
        ({"wrapper": ["no-such-runtime", "exec"]}, "no-such-runtime: not found"),
    ],
)
def test_a_node_that_cannot_start_says_why(options, words):
    with pytest.raises(cs.ClusterError, match=words):
        cs.start(cs.SSH(["n2"]), **options)


def test_a_wrapper_is_waited_for_until_its_container_exists():
    wrapper = ["nsenter", "--uts=/run/local/box"]
    with cs.start(cs.SSH(["n2"]), wrapper=wrapper, warm=False, wait=False) as s:
        until(lambda: "waiting for its wrapper" in s.nodes().detail[0])
        make = "touch /run/local/new && unshare --uts=/run/local/new hostname box"
        bed("on", "n2", "sh", "-c", f"{make} && ln -s new /run/local/box")
        job = s.run(["uname", "-n"])
        job.wait(PATIENCE)
        assert printed(job) == ["box"]


def test_doctor_names_the_odd_one_out(caplog):
    output(sys.executable, "-m", "venv", "--without-pip", "bare")
    setup = f'[ "$(uname -n)" != n3 ] || {{ PATH={Path.cwd()}/bare/bin:$PATH; ulimit -Sn 100; }}'
    with cs.start(cs.SSH("n[1-3]"), nodes=3, setup=setup, warm=False) as s:
        table = s.doctor().set_index("host")
        assert list(table.problems[["n1", "n2"]]) == [[], []]
        assert (table.interface["n1"], table.open_files["n3"]) == ("eth0", 100)
        assert table.torch["n1"].startswith("2.")
        problems = table.problems["n3"]
        assert f"(n3) has no `torch` in {Path.cwd()}/bare/bin/python3. Pass" in problems[0]
        assert "has a limit of 100 on open files, and 2 other nodes a limit of" in problems[-1]
        assert messages(s, "doctor") == problems == caplog.messages


def test_a_wrapper_whose_calls_share_no_files_is_refused():
    private = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /tmp && exec "$@"', "sh"]
    with pytest.raises(cs.ClusterError, match="each call of its wrapper gets its own /tmp"):
        cs.start(cs.SSH(["n2"]), wrapper=private, warm=False)


def test_python_in_a_shell_is_the_ranks_and_its_streams_stay_apart(capfd):
    code = "import sys; print(sys.prefix); print('aside', file=sys.stderr)"
    with cs.start(cs.SSH(["n2"]), warm=False) as s:
        assert s.shell("node-0", ["python", "-c", code]) == 0
    assert capfd.readouterr() == (f"{sys.prefix}\n", "aside\n")


def test_a_login_host_that_is_away_hides_no_other_session():
    with (
        cs.start(cs.SSH(["n2"], login="n1"), warm=False, name="far"),
        cs.start(warm=False, name="near"),
    ):
        bed("cut", "n1")
        listed = output(sys.executable, "-m", "clustersession", "ls")
        bed("heal")
    assert [line.split()[:2] for line in listed.splitlines()[1:]] == [
        ["far", "unreachable"],
        ["near", "ready"],
    ]


def test_a_connection_that_one_caller_has_just_given_up_is_made_anew_for_the_next():
    async def host_name():
        connections = Connections("test", None, ask=None)
        first = asyncio.create_task(connections.open("n1"))
        await asyncio.sleep(0)  # each of these lets the other tasks take one turn
        first.cancel()
        await asyncio.sleep(0)
        link = await connections.open("n1")
        link.write(b"uname -n; exit\n")
        said = await link.reader.read()
        await connections.close()
        return said

    assert asyncio.run(host_name()) == b"n1\n"
