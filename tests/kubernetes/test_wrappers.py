"""The manual's `wrapper=` recipes. They run in this bed for its namespaces and cgroups."""

import pytest

import clustersession as cs
from tests.isolation import until
from tests.kubernetes.engines import IMAGE, MOUNTS, after_a_kill_in, containers, recipe


def test_a_container_for_each_node_lasts_just_as_long_as_its_node(engine):
    with after_a_kill_in(recipe(f"{engine} run", IMAGE=[*MOUNTS, IMAGE])) as (kept, killed):
        until(lambda: not any(each in killed for each in containers(engine)), 30)
        assert any(each in kept for each in containers(engine))
    until(lambda: not containers(engine), 30)


def test_a_wrapper_whose_calls_cannot_see_each_other_is_refused(engine):
    wrapper = recipe(f"{engine} run", IMAGE=[*MOUNTS, IMAGE], **{"--pid=host": []})
    with pytest.raises(
        cs.ClusterError, match="each call of its wrapper sees only its own processes"
    ):
        cs.start(cs.Local(gpus=0), warm=False, wrapper=wrapper)
    until(lambda: not containers(engine), 30)
