"""EC2 from end to end: moto's API, and a real host behind each instance."""

import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import clustersession as cs
from tests import aws
from tests.aws import rules, tags
from tests.cluster.bed import FOLDER, PRIVATE, bed, host_of, provider
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    finish_with_the_plain_weights,
    kill_controller,
    messages,
    printed,
    ranks_when,
    train_on,
)
from tests.isolation import until
from tests.programs.training import train

COMMAND = [sys.executable, "-m", "clustersession"]


def start(nodes=1, session=None, **settings):
    return cs.start(provider("ec2", **settings), nodes=nodes, warm=False, **session or {})


def cli(*words, typed=""):
    done = subprocess.run(
        [*COMMAND, *words], input=typed, capture_output=True, text=True, check=False
    )
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def await_node(session, node, state, detail=""):
    def is_there():
        rows = session.nodes().set_index("node")
        return node in rows.index and rows.state[node] == state and detail in rows.detail[node]

    until(is_there)


def hold_launches(cloud):
    """From now on, an instance is launched and nobody is told until the result is set."""
    go_on = threading.Event()
    cloud.hooks["RunInstances"] = lambda _, proceed: (proceed(), go_on.wait(PATIENCE))[0]
    return go_on


def test_the_defaults_are_safe_and_the_cost_is_shown(cloud, monkeypatch, tmp_path):
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(tmp_path / ".home" / "Application Support"))
    up = "up ec2 --instance-type g5.xlarge --nodes 2 --no-warm --name demo --max-cost $50"
    status, said = cli(*up.split())
    assert status == 0, said
    with cs.attach("demo") as s:
        assert "$2.01 an hour" in said
        assert "of $50.00 so far" in said
        assert list(s.nodes().hourly_price) == [aws.PRICE] * 2
        assert set(s.nodes().host) == set(cloud.running())
        (group,) = cloud.groups()
        assert rules(group) == {
            ("-1", None, group["GroupId"]),
            ("tcp", 22, "10.77.0.0/16"),
            ("tcp", 22, "10.77.0.10/32"),
        }
        for instance in cloud.running().values():
            assert instance["ImageId"] == aws.NEWEST
            assert instance["MetadataOptions"]["HttpTokens"] == "required"
            (interface,) = instance["NetworkInterfaces"]
            assert [each["GroupId"] for each in interface["Groups"]] == [group["GroupId"]]
            assert tags(instance)["clustersession:name"] == "demo"
        volumes = cloud.ec2.describe_volumes()["Volumes"]
        assert [(v["Encrypted"], tags(v)["clustersession:name"]) for v in volumes] == [
            (True, "demo")
        ] * 2
        job = s.run(["sh", "-c", "echo $USER $IMAGE_PYTORCH"])
        job.wait(PATIENCE)
        assert printed(job) == ["ubuntu yes"] * 2
        assert s._async._connection.spec.idle_timeout == 3600
        assert cloud.asked("checkip") == []
        s.stop()
    assert not cloud.running()
    assert not list(tmp_path.glob(".home/**/ec2")), "its keys are gone"


def test_a_profile_brings_a_subnet_a_group_a_role_and_a_jump_host(cloud):
    group = cloud.ec2.create_security_group(GroupName="own", Description="own", VpcId=cloud.vpc)
    role = aws.make_role("trainer")
    Path("clustersession.toml").write_text(
        f"""
        [profiles.own]
        provider = "ec2"
        instance_type = "m5.large"
        image = "{aws.PLAIN}"
        subnet = "{cloud.subnets[1]}"
        security_groups = ["{group["GroupId"]}"]
        role = "trainer"
        jump = "n1"
        config = "{FOLDER}/ssh_config"
        disk = "200G"
        tags = {{ team = "vision" }}
        python = "{sys.executable}"
        warm = false
        """
    )
    with cs.start("own") as s:
        job = s.run(["sh", "-c", "echo $USER ${IMAGE_PYTORCH-no} ${SSH_CLIENT%% *}"])
        job.wait(PATIENCE)
        assert printed(job) == ["ec2-user no 10.77.0.11"]
        (instance,) = cloud.running().values()
        assert (instance["SubnetId"], tags(instance)["team"]) == (cloud.subnets[1], "vision")
        assert instance["IamInstanceProfile"]["Arn"] == role
        assert [volume["Size"] for volume in cloud.ec2.describe_volumes()["Volumes"]] == [200]
    assert cloud.asked("CreateSecurityGroup") == cloud.asked("DeleteSecurityGroup") == []
    assert cloud.asked("AuthorizeSecurityGroupIngress") == []


def test_a_host_with_another_key_is_never_used(cloud):
    cloud.boots = False
    s = start(session={"wait": False})
    instance = until(lambda: next(iter(cloud.user_data), None))
    config = json.loads(cloud.user_data[instance].partition("\n")[2])
    config["ssh_keys"]["ed25519_private"] = (FOLDER / "keys/n1").read_text()
    cloud.user_data[instance] = f"#cloud-config\n{json.dumps(config)}"
    cloud.boot(instance)
    await_node(s, "node-0", "booting", "Host key verification failed")


def test_an_instance_that_ssh_never_reaches_is_terminated(cloud):
    cloud.boots = False
    with pytest.raises(cs.ClusterError, match=r"SSH did not let us in .* Check ssh_from"):
        start(boot_timeout=0)
    assert (len(cloud.user_data), cloud.running()) == (1, {})


def test_each_state_says_what_is_happening_and_can_be_killed(cloud):
    cloud.hooks["RunInstances"] = lambda *_: aws.error("InsufficientInstanceCapacity", 500)
    waits = f"until [ -e {Path.cwd()}/set-up ]; do sleep 0.1; done"
    s = start(session={"setup": waits, "wait": False})

    def kill(node):
        before = set(cloud.running())
        s.kill(node, replace=True, timeout=PATIENCE)
        assert not before & set(cloud.running())

    await_node(s, "node-0", "requested", "no capacity for a g5.xlarge in us-east-1a")
    await_node(s, "node-0", "requested", "us-east-1b")
    kill("node-0")
    cloud.boots = False
    cloud.hooks.clear()
    await_node(s, "node-1", "booting", "its instance is booting")
    cloud.boots = True
    kill("node-1")
    await_node(s, "node-2", "booting", "setting up")
    kill("node-2")
    Path("set-up").touch()
    await_node(s, "node-3", "ready")
    assert s.nodes().detail[0] == ""
    s.run(FOREVER, outputs=["/run/local/result"])
    ranks_when(s, 1)
    bed("cut", cloud.hosts[host_of(s, "node-3")])
    kill("node-3")
    [volume] = [v for v in cloud.ec2.describe_volumes()["Volumes"] if v["State"] == "available"]
    assert f"its disk {volume['VolumeId']}, which is kept" in messages(s, "output_stranded")[0]
    cloud.ec2.delete_volume(VolumeId=volume["VolumeId"])
    assert messages(s, "release_failed") == messages(s, "node_failed") == []


def test_a_partial_launch_leaves_nothing(cloud):
    turns = iter([True])
    refusal = aws.error("VcpuLimitExceeded", message="Your vCPU limit is 4.")
    cloud.hooks["RunInstances"] = lambda _, proceed: proceed() if next(turns, False) else refusal
    with pytest.raises(cs.ClusterError, match=r"your quota in us-east-1 .* vCPU limit is 4"):
        start(nodes=2)
    assert (len(cloud.user_data), cloud.running()) == (1, {})


def test_an_interrupt_in_mid_launch_leaves_nothing(cloud):
    go_on = hold_launches(cloud)
    # A shell may have started us with the signal ignored.
    argv = ["env", "--default-signal=INT", *COMMAND, "up", "--instance-type", "g5.xlarge"]
    with subprocess.Popen(argv) as up:
        until(cloud.running)
        up.send_signal(signal.SIGINT)
        until(lambda: messages(cs.attach("default"), "stop"))
        go_on.set()
        assert up.wait(PATIENCE) == 130
    until(lambda: not cloud.owned())


def test_a_launch_whose_answer_is_lost_is_not_paid_for_twice(cloud):
    """Unlike AWS, moto ignores the token, so here the first instance must also be found."""
    lost = iter([aws.error("InternalError", 500)])
    cloud.hooks["RunInstances"] = lambda _, proceed: next(lost, proceed())
    with start() as s:
        first, second = cloud.asked("RunInstances")
        assert first == second
        assert first["ClientToken"]
        until(lambda: list(cloud.running()) == [host_of(s, "node-0")])


def test_a_new_controller_uses_the_instance_that_a_dead_one_never_heard_of(cloud):
    go_on = hold_launches(cloud)
    s = start(session={"wait": False})
    (instance,) = until(cloud.running)
    kill_controller(s)
    go_on.set()
    await_node(s, "node-0", "ready")
    assert (host_of(s, "node-0"), len(cloud.asked("RunInstances"))) == (instance, 1)


def test_with_expired_credentials_ssh_ends_an_instance_and_a_busy_group_goes_later(cloud):
    s = start(nodes=2)
    cloud.hooks["TerminateInstances"] = lambda *_: aws.error("RequestExpired")
    doomed = host_of(s, "node-1")
    s.kill("node-1", timeout=PATIENCE)
    assert f"{doomed} may still run: AWS refused your" in messages(s, "release_failed")[0]
    until(lambda: doomed not in cloud.running())
    cloud.hooks = {"DeleteSecurityGroup": lambda *_: aws.error("DependencyViolation")}
    s.stop()
    assert (cloud.running(), len(cloud.groups())) == ({}, 1)
    cloud.hooks.clear()
    until(lambda: not cloud.groups())


def test_on_a_spot_notice_the_node_leaves_gracefully_and_is_replaced_at_once(cloud):
    with cs.start(provider("ec2", spot=True), nodes=2) as s:
        assert list(s.nodes().hourly_price) == [aws.SPOT_PRICE] * 2
        job = s.run(train)
        train_on(job)
        ranks_when(s, 2)
        cloud.give_notice(recalled := host_of(s, "node-0"))
        until(lambda: recalled not in cloud.running())
        until(lambda: set(ranks_when(s, 2).node) == {"node-1", "node-2"})
        train_on(job)
        assert [result["redone"] for result in finish_with_the_plain_weights(job)] == [0, 0]
        events = s.events()
        (notice,) = events[events.kind == "preempted"].itertuples()
        assert f"AWS takes its spot instance {recalled} back" in notice.message
        assert events.kind[notice.Index + 1] == "node_requested"
        assert messages(s, "node_lost") == messages(s, "rank_failed") == []


def test_an_instance_ends_itself_once_its_agent_has_gone_and_a_look_does_not_renew_it(cloud):
    s = start()
    instance, agent = host_of(s, "node-0"), s.nodes().pid[0]
    kill_controller(s)
    assert cloud.pass_time(instance, 86400)
    bed("on", cloud.hosts[instance], "kill", agent)
    until(
        lambda: (
            "-m clustersession.agent" not in bed("on", cloud.hosts[instance], "ps", "-ewwo", "args")
        )
    )
    assert cloud.pass_time(instance, 1200)
    assert not cloud.pass_time(instance, 601)
    until(lambda: not cloud.running())
    assert "not paid for again unasked" in until(lambda: messages(s, "node_failed"))[0]
    assert len(cloud.asked("RunInstances")) == 1
    s.scale(1, timeout=PATIENCE)
    assert len(cloud.running()) == 1


def test_with_max_cost_an_instance_has_a_deadline_that_needs_no_agent_or_controller(cloud):
    s = start(nodes=2, max_cost=20, hourly_price=1)
    instance = host_of(s, "node-0")

    def has_hours(hours):
        return abs(cloud.deadline(instance) - time.time() - 3600 * hours) < 900

    until(lambda: has_hours(10))
    s.kill("node-1", timeout=PATIENCE)
    until(lambda: has_hours(20))
    kill_controller(s)
    assert cloud.pass_time(instance, 19 * 3600)
    assert not cloud.pass_time(instance, 2 * 3600)
    until(lambda: not cloud.running())


def test_at_max_cost_the_job_checkpoints_and_the_session_stops(cloud, unshared):
    """The second node costs so much that the sum is spent just when the test is ready for it."""
    s = cs.start(provider("ec2", spot=True, fallback=True, max_cost=1000))
    job = s.run(train, args=[None, (), {"checkpoint": "saved", "checkpoint_every": 10**6}])
    train_on(job)
    cloud.boots = False
    cloud.hooks["GetProducts"] = lambda *_: aws.price_list(1000 * 3600 / 2)
    cloud.hooks["RunInstances"] = lambda arguments, proceed: (
        aws.error("InsufficientInstanceCapacity", 500)
        if "InstanceMarketOptions.MarketType" in arguments
        else proceed()
    )
    s.scale(2, wait=False)
    with pytest.raises(cs.JobCancelled):
        job.wait(PATIENCE)
    until(lambda: messages(s, "stopped"))
    assert "node-1 is an on-demand instance" in messages(s, "on_demand")[0]
    assert "of its max_cost of $1000.00, and stops in" in messages(s, "cost_warning")[0]
    assert "having spent" in messages(s, "stop")[0]
    assert list((unshared / "saved").iterdir())
    assert f"of {job.step + 1} steps" in messages(s, "checkpoint")[-1]
    assert not cloud.running()


def test_a_disk_outlives_its_instance_only_while_it_holds_results(cloud, unshared):
    def kept_disks():
        [instance] = cloud.ec2.describe_instances()["Reservations"][0]["Instances"]
        disks = (mapping["Ebs"] for mapping in instance["BlockDeviceMappings"])
        return [disk["VolumeId"] for disk in disks if not disk["DeleteOnTermination"]]

    s = start(session={"env": {"CLUSTERSESSION_TMP": PRIVATE}})
    job = s.run(["sh", "-c", "echo 1 > first; exec sleep 600"])
    until(lambda: kept_disks() and Path("first").exists())
    job.cancel()
    until(lambda: not kept_disks())
    s.run(FOREVER)
    [volume], instance = until(kept_disks), host_of(s, "node-0")
    kill_controller(s)  # the laptop is closed, and the instance ends itself
    cloud.shut_down(instance)
    until(lambda: messages(s, "output_stranded"))
    assert f"its disk {volume}, which is kept" in cli("status")[1]
    s.stop()
    [listed] = [each for each in json.loads(cli("gc", "--json")[1]) if each["kind"] == "volume"]
    assert (listed["id"], "the disk of node-0" in listed["detail"]) == (volume, True)
    assert cli("gc", "--yes")[0] == 0


def test_an_idle_session_warns_and_stops(cloud):
    s = start(session={"idle_timeout": 0.5, "wait": False})
    until(lambda: messages(s, "stopped"))
    assert messages(s, "idle_warning")
    assert (len(cloud.user_data), cloud.running()) == (1, {})


def test_gc_removes_on_confirmation_what_no_live_session_of_ours_uses(cloud):
    assert cli("gc") == (0, "Nothing with our tags was found.")
    live, dead = (start(session={"name": name}) for name in ("live", "dead"))
    kept, abandoned = host_of(live, "node-0"), host_of(dead, "node-0")
    kill_controller(dead)
    for tagging in ([], aws.marks("volume", "theirs", "colleague@elsewhere")):
        cloud.ec2.create_volume(AvailabilityZone=aws.ZONES[0], Size=7, TagSpecifications=tagging)
    before = cloud.owned()
    for typed in ("", "n\n"):
        status, said = cli("gc", typed=typed)
        assert (status, cloud.owned()) == (0, before)
    assert all(
        part in said for part in ("Kept: live", "Kept: theirs", "To remove: dead", abandoned)
    )
    listed = json.loads(cli("gc", "--json")[1])
    assert [each["kind"] for each in listed if not each["kept"]] == ["instance", "security group"]
    assert cli("gc", typed="y\n")[1].endswith("Removed 2 resources.")
    assert messages(dead, "stopped"), "or it would replace its node"
    assert cli("gc", "--yes", "--everyone")[1].endswith("Removed 1 resource.")
    assert (list(cloud.running()), len(cloud.groups())) == ([kept], 1)
    assert [volume["Size"] for volume in cloud.ec2.describe_volumes()["Volumes"]].count(7) == 1
