"""Finds what our tags still own, and removes it."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.providers.ec2.api import Api, AwsError, Passing
from clustersession.providers.ec2.request import NAME_TAG, OWNER_TAG, SESSION_TAG, tags_of

INSTANCE, GROUP, VOLUME = "instance", "security group", "volume"
_UNENDED = ("pending", "running", "stopping", "stopped", "shutting-down")
_NOT_FOUND_PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_PAUSE_SECONDS = (0.5, 15.0)
_CLOSE_SECONDS = 10.0
_JANITOR_SECONDS = 1800.0


@dataclass(frozen=True)
class CloudResource:
    region: str
    kind: str
    id: str
    detail: str
    session: str
    session_id: str
    owner: str


async def find(api: Api, session_id: str | None = None) -> list[CloudResource]:
    """Instances first, since a group can go only after them."""
    ours = {f"tag:{SESSION_TAG}": [session_id]} if session_id else {"tag-key": [SESSION_TAG]}
    instances, volumes, groups = await asyncio.gather(
        api.instances({**ours, "instance-state-name": _UNENDED}),
        api.find("describe_volumes", "Volumes", {**ours, "status": ["available"]}),
        api.find("describe_security_groups", "SecurityGroups", ours),
    )

    def leftover(kind: str, id: str, detail: str, resource: dict[str, Any]) -> CloudResource:
        tags = tags_of(resource)
        marks = (tags.get(tag, "") for tag in (NAME_TAG, SESSION_TAG, OWNER_TAG))
        return CloudResource(api.region, kind, id, detail, *marks)

    return [
        *(leftover(INSTANCE, each["InstanceId"], _described(each), each) for each in instances),
        *(leftover(VOLUME, each["VolumeId"], f"{each['Size']} GiB", each) for each in volumes),
        *(leftover(GROUP, each["GroupId"], "", each) for each in groups),
    ]


async def remove(api: Api, leftover: CloudResource) -> bool:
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


async def terminate(api: Api, instance: str, may_be_new: bool) -> bool:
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
    raise Passing("AWS does not know of it yet")


async def sweep(api: Api, session_id: str) -> bool:
    """Whether nothing is left of an ended session, but the volumes that it was asked to keep."""
    doomed = (each for each in await find(api, session_id) if each.kind != VOLUME)
    return all([await remove(api, each) for each in doomed])


async def sweep_or_hand_over(api: Api, session_id: str) -> None:
    """Instances take minutes to shut down, and `stop` should not wait for that."""
    with log_and_ignore(ClusterError, asyncio.TimeoutError):
        if await asyncio.wait_for(sweep(api, session_id), _CLOSE_SECONDS):
            return
    subprocess.Popen(
        [sys.executable, "-m", __name__, session_id, api.region, *filter(None, [api.profile])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd=Path(__file__).parents[3],  # so that it runs this very copy of the package
        start_new_session=True,
    )


async def regions(api: Api) -> Sequence[str]:
    return [each["RegionName"] for each in await api.find("describe_regions", "Regions", {})]


async def _sweep_until_clean(session_id: str, region: str, profile: str | None = None) -> None:
    api, pause = Api(region, profile), _PAUSE_SECONDS[0]
    give_up = time.monotonic() + _JANITOR_SECONDS
    with log_and_ignore(AwsError):  # what is left then is for `gc`
        while time.monotonic() < give_up:
            with log_and_ignore(Passing):
                if await sweep(api, session_id):
                    return
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _PAUSE_SECONDS[1])


def _described(instance: dict[str, Any]) -> str:
    since = instance["LaunchTime"].astimezone().strftime("%Y-%m-%d %H:%M")
    return f"{instance['InstanceType']}, {instance['State']['Name']}, launched {since}"


if __name__ == "__main__":
    asyncio.run(_sweep_until_clean(*sys.argv[1:]))
