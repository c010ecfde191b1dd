"""Finds the resources that have our tags, and removes them."""

import asyncio
import logging
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.providers import TransientError
from clustersession.providers.ec2.api import AwsApi, AwsError
from clustersession.providers.ec2.request import NAME_TAG, NODE_TAG, OWNER_TAG, SESSION_TAG, tags_of
from clustersession.providers.resources import Resource

INSTANCE, GROUP, VOLUME = "instance", "security group", "volume"
_UNENDED = ("pending", "running", "stopping", "stopped", "shutting-down")
_NOT_FOUND_PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_PAUSE_SECONDS = (0.5, 15.0)
_CLOSE_SECONDS = 10.0
_BACKGROUND_SECONDS = 1800.0
_log = logging.getLogger(__name__)


async def find(api: AwsApi, session_id: str | None = None) -> list[Resource]:
    """Instances first, since a group can go only after them."""
    ours = {f"tag:{SESSION_TAG}": [session_id]} if session_id else {"tag-key": [SESSION_TAG]}
    instances, volumes, groups = await asyncio.gather(
        api.instances({**ours, "instance-state-name": _UNENDED}),
        api.find("describe_volumes", "Volumes", {**ours, "status": ["available"]}),
        api.find("describe_security_groups", "SecurityGroups", ours),
    )

    def leftover(kind: str, id: str, detail: str, resource: dict[str, Any]) -> Resource:
        tags = tags_of(resource)
        marks = (tags.get(tag, "") for tag in (NAME_TAG, SESSION_TAG, OWNER_TAG))
        return Resource(api.region, kind, id, detail, *marks)

    return [
        *(leftover(INSTANCE, each["InstanceId"], _described(each), each) for each in instances),
        *(leftover(VOLUME, each["VolumeId"], _described_volume(each), each) for each in volumes),
        *(leftover(GROUP, each["GroupId"], "", each) for each in groups),
    ]


async def remove(api: AwsApi, leftover: Resource) -> bool:
    """False for a group whose instances have yet to shut down."""
    try:
        if leftover.kind == INSTANCE:
            await terminate(api, leftover.id, may_be_new=False)
        elif leftover.kind == VOLUME:
            await api.call("delete_volume", VolumeId=leftover.id)
        else:
            await api.call("delete_security_group", GroupId=leftover.id)
    except AwsError as error:
        if error.code == "DependencyViolation":
            return False
        if not error.code.endswith(".NotFound"):
            raise
    return True


async def terminate(api: AwsApi, instance: str, may_be_new: bool) -> bool:
    """Whether AWS knew of it. A new instance can be NotFound for a while, and is waited for."""
    for pause in _NOT_FOUND_PAUSES:
        try:
            await api.call("terminate_instances", InstanceIds=[instance])
        except AwsError as error:
            if error.code != "InvalidInstanceID.NotFound":
                raise
            if not may_be_new:
                return False
            await asyncio.sleep(pause)
        else:
            return True
    raise TransientError("AWS does not know of it yet")


async def _remove_once(api: AwsApi, session_id: str) -> bool:
    """Whether nothing is left of an ended session, but the volumes that it has kept."""
    unwanted = (each for each in await find(api, session_id) if each.kind != VOLUME)
    return all([await remove(api, each) for each in unwanted])


async def remove_session(api: AwsApi, session_id: str) -> None:
    """Instances take minutes to shut down, so a background process finishes what `stop` began."""
    with log_and_ignore(ClusterError, asyncio.TimeoutError):
        if await asyncio.wait_for(_remove_once(api, session_id), _CLOSE_SECONDS):
            return
    arguments = [session_id, api.region, api.profile] if api.profile else [session_id, api.region]
    subprocess.Popen(
        [sys.executable, "-m", __name__, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd=Path(__file__).parents[3],  # so that it runs this very copy of the package
        start_new_session=True,
    )


async def regions(api: AwsApi) -> Sequence[str]:
    return [each["RegionName"] for each in await api.find("describe_regions", "Regions", {})]


async def _remove_until_none_is_left(
    session_id: str, region: str, profile: str | None = None
) -> None:
    api, pause = AwsApi(region, profile), _PAUSE_SECONDS[0]
    give_up = time.monotonic() + _BACKGROUND_SECONDS
    try:
        while time.monotonic() < give_up:
            with log_and_ignore(TransientError):
                if await _remove_once(api, session_id):
                    return
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _PAUSE_SECONDS[1])
        problem = "it is still in use"
    except AwsError as error:
        problem = str(error)
    # This process shares the controller's stderr, so the line goes to the controller's log.
    _log.warning("Not everything in %s was removed (%s). Run `clustersession gc`.", region, problem)


def _described_volume(volume: dict[str, Any]) -> str:
    size, node = f"{volume['Size']} GiB", tags_of(volume).get(NODE_TAG)
    return f"{size}, the disk of {node}; it may hold the only copy of its results" if node else size


def _described(instance: dict[str, Any]) -> str:
    since = instance["LaunchTime"].astimezone().strftime("%Y-%m-%d %H:%M")
    return f"{instance['InstanceType']}, {instance['State']['Name']}, launched {since}"


if __name__ == "__main__":
    asyncio.run(_remove_until_none_is_left(*sys.argv[1:]))
