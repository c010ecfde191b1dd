"""One training, through all that a cluster does to it, must end with the undisturbed weights."""

import subprocess

import pytest

import clustersession as cs
from tests.cluster.bed import host_of, provider
from tests.integration.helpers import (
    PATIENCE,
    controller_pid,
    finish_with_the_plain_weights,
    messages,
    ranks_when,
    train_on,
)
from tests.isolation import until
from tests.kubernetes import bed
from tests.programs.training import train

pytestmark = [pytest.mark.usefixtures("on_volume"), pytest.mark.timeout(600)]


def cut_streams(session):
    """Returns once the controller has opened others."""
    cut = bed.streams_of(controller_pid(session))
    assert cut
    for stream in cut:
        stream.kill()
    wanted = len(session.nodes())
    until(lambda: len(set(bed.streams_of(controller_pid(session))) - set(cut)) >= wanted)


def all_nodes_become(session, state):
    until(lambda: set(session.nodes().state) == {state})


def test_outages_end_nothing_and_a_deleted_or_drained_pod_costs_no_step(tmp_path, token):
    with cs.start(provider("kubernetes"), nodes=2) as s:
        job = s.run(train)
        train_on(job)
        before = ranks_when(s, 2)

        subprocess.run(["kubectl", "config", "use-context", "down"], check=True)
        cut_streams(s)
        train_on(job)

        bed.log_in(tmp_path, "expired")
        bed.streams_of(controller_pid(s))[0].kill()
        [said] = until(lambda: messages(s, "kubernetes_silent"))
        assert "may have expired" in said
        assert "Log in to the cluster again" in said
        bed.log_in(tmp_path, token)
        all_nodes_become(s, "ready")

        for daemon in ("kubelet", "kube-apiserver"):
            with bed.stopped(daemon):
                all_nodes_become(s, "unreachable")
            all_nodes_become(s, "ready")
            train_on(job)
        assert s.ranks()[["node", "pid", "attempt"]].equals(before[["node", "pid", "attempt"]])
        assert messages(s, "node_lost") == []

        deleted = host_of(s, "node-0")
        bed.admin("delete", "pod", deleted, "--force", "--grace-period=0")
        assert until(lambda: messages(s, "node_lost")) == [
            f"node-0 ({deleted}) was lost: its pod was deleted."
        ]
        until(lambda: messages(s, "recovered"))
        ranks_when(s, 2, attempt=3)
        train_on(job)
        s.kill("node-1", timeout=PATIENCE)
        train_on(job)

        # The only copy of the state is on the pod that is drained.
        bed.evict(drained := host_of(s, "node-2"))
        [warning] = until(lambda: messages(s, "preempted"))
        assert "its pod is evicted, as in a drain of bed" in warning
        until(lambda: drained not in bed.pods(), PATIENCE)
        assert list(ranks_when(s, 1).node) == ["node-3"]
        train_on(job)
        finish_with_the_plain_weights(job)
        assert len(messages(s, "node_lost")) == 1
        for kind in ("rank_failed", "steps_backwards", "drain_forced", "release_failed"):
            assert messages(s, kind) == []
