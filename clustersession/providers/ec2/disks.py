"""Lets an instance's disk outlive it, for as long as that disk holds results."""

from clustersession.model.errors import ClusterError
from clustersession.providers.ec2.api import AwsApi

_ENDED = ("shutting-down", "terminated")


async def keep_root_volume(api: AwsApi, instance: str, keep: bool) -> str:
    """Returns the volume's id. It is set beforehand, since an instance can end at any time."""
    found = next(iter(await api.instances({"instance-id": [instance]})), None)
    if found is None or found["State"]["Name"] in _ENDED:
        raise ClusterError(f"{instance} has ended already")
    root = found["RootDeviceName"]
    volumes = (each["Ebs"] for each in found["BlockDeviceMappings"] if each["DeviceName"] == root)
    if (volume := next(volumes, None)) is None:
        raise ClusterError(f"{instance} has no EBS root volume")
    await api.call(
        "modify_instance_attribute",
        InstanceId=instance,
        BlockDeviceMappings=[{"DeviceName": root, "Ebs": {"DeleteOnTermination": not keep}}],
    )
    return str(volume["VolumeId"])
