"""What the user left open, found without making anything: the image, the subnets and prices."""

import asyncio
import json
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from clustersession.model.errors import Hopeless
from clustersession.providers.ec2.api import AwsApi, AwsError, BadCredentials
from clustersession.providers.ec2.request import EC2Request

# The names for x86 and for Arm have these words in common.
_DEEP_LEARNING = "Deep Learning *OSS Nvidia Driver *GPU PyTorch * (Ubuntu *"
_SPARE_GIB = 50
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
}


@dataclass(frozen=True)
class Image:
    id: str
    user: str
    disks: list[dict[str, Any]]


@dataclass(frozen=True)
class Subnet:
    id: str
    zone: str
    vpc: str
    range: str
    public: bool  # its instances get a public address


async def find_image(api: AwsApi, request: EC2Request, chosen: str | None) -> Image:
    kinds = await api.find(
        "describe_instance_types", "InstanceTypes", {"instance-type": [request.instance_type]}
    )
    if not kinds:
        raise Hopeless(
            f"{api.region} has no instance type {request.instance_type!r}. "
            "Check its spelling, or choose another region"
        )
    processors = kinds[0]["ProcessorInfo"]["SupportedArchitectures"]
    if chosen:
        images = await api.find(
            "describe_images", "Images", {"image-id": [chosen]}, IncludeDeprecated=True
        )
    else:
        where = {"name": [_DEEP_LEARNING], "architecture": processors, "state": ["available"]}
        images = await api.find("describe_images", "Images", where, Owners=["amazon"])
    if not images:
        what = f"image {chosen} that you can use" if chosen else "Deep Learning AMI for that type"
        raise Hopeless(f"{api.region} has no {what}. Pass the id of one in that region as image=")
    image = max(images, key=_recency)
    if image["Architecture"] not in processors:
        raise Hopeless(
            f"{image['ImageId']} is for {image['Architecture']}, and {request.instance_type} is "
            f"{' or '.join(processors)}. Choose another image or instance type"
        )
    user = request.user or _usual_user(image.get("Name", ""))
    return Image(image["ImageId"], user, _disks(image, request.disk))


async def find_subnets(api: AwsApi, request: EC2Request) -> list[Subnet]:
    """In the order in which they are tried."""
    where = {"subnet-id": request.subnet} if request.subnet else {"default-for-az": ["true"]}
    listed, offers = await asyncio.gather(
        api.find("describe_subnets", "Subnets", where),
        api.find(
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            {"instance-type": [request.instance_type]},
            LocationType="availability-zone",
        ),
    )
    subnets = [_subnet(each, request) for each in listed]
    if missing := sorted(set(request.subnet) - {subnet.id for subnet in subnets}):
        raise Hopeless(f"{api.region} has no {missing[0]}. Check subnet= and region=")
    if not subnets:
        raise Hopeless(f"{api.region} has no default VPC. Pass a subnet of your own as subnet=")
    if len({subnet.vpc for subnet in subnets}) > 1:
        raise Hopeless("the subnets are in several VPCs, and nodes must share one")
    offered = sorted(offer["Location"] for offer in offers)
    zones = [zone for zone in request.zones or offered if zone in offered]
    if not (usable := [subnet for subnet in subnets if subnet.zone in zones]):
        raise Hopeless(
            f"{request.instance_type} is offered in {', '.join(offered) or 'no zone'}, which "
            "leaves none of the subnets to launch into. Change subnet= or zones="
        )
    if request.subnet and not request.zones:
        return sorted(usable, key=lambda subnet: request.subnet.index(subnet.id))
    return sorted(usable, key=lambda subnet: zones.index(subnet.zone))


async def count_efa_cards(api: AwsApi, instance_type: str) -> int:
    """How many of the type's network cards take an Elastic Fabric Adapter."""
    where = {"instance-type": [instance_type]}
    [kind] = await api.find("describe_instance_types", "InstanceTypes", where)
    network = kind.get("NetworkInfo", {})
    if not network.get("EfaSupported"):
        raise Hopeless(
            f"{instance_type} has no Elastic Fabric Adapter. Choose a type that has one, such as "
            "g5.8xlarge, or leave out efa="
        )
    return int(network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1))


async def check_account(api: AwsApi, vpc: str) -> None:
    """A later controller may have other credentials, and to those every instance seems gone."""
    if not await api.find("describe_vpcs", "Vpcs", {"vpc-id": [vpc]}):
        raise BadCredentials(
            f"the controller's AWS credentials do not see the session's {vpc}, so they are of "
            "another account. It has those of the shell that last started it"
        )


async def spot_price(api: AwsApi, instance_type: str, zone: str) -> float:
    history = await api.find(
        "describe_spot_price_history",
        "SpotPriceHistory",
        {"availability-zone": [zone]},
        InstanceTypes=[instance_type],
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.now(timezone.utc),
    )
    if not history:
        raise AwsError(f"AWS lists no spot price in {zone}")
    return float(max(history, key=lambda entry: entry["Timestamp"])["SpotPrice"])


async def on_demand_price(api: AwsApi, instance_type: str) -> float:
    terms = {**_PLAIN_LINUX, "instanceType": instance_type, "regionCode": api.region}
    filters = [{"Type": "TERM_MATCH", "Field": key, "Value": value} for key, value in terms.items()]
    found = await api.call("get_products", "pricing", ServiceCode="AmazonEC2", Filters=filters)
    prices = (
        float(dimension["pricePerUnit"].get("USD", 0))
        for product in map(json.loads, found["PriceList"])
        for term in product["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    )
    if price := max(prices, default=0.0):  # a capacity block is listed too, at nothing
        return price
    raise AwsError("AWS's price list does not have it")


def _recency(image: dict[str, Any]) -> tuple[list[int], str]:
    """Images with an older PyTorch are rebuilt too, so the date alone does not tell."""
    version = re.search(r"PyTorch (\d+(?:\.\d+)*)", image.get("Name", ""))
    numbers = [int(part) for part in version[1].split(".")] if version else []
    return numbers, image.get("CreationDate", "")


def _usual_user(image_name: str) -> str:
    if re.search("amazon linux|amzn|al2023|rhel", image_name, re.IGNORECASE):
        return "ec2-user"
    return "admin" if "debian" in image_name.lower() else "ubuntu"


def _disks(image: dict[str, Any], root_gib: int | None) -> list[dict[str, Any]]:
    disks = []
    for mapping in (each for each in image["BlockDeviceMappings"] if "Ebs" in each):
        disk: dict[str, Any] = {"Encrypted": True, "DeleteOnTermination": True}
        if mapping["DeviceName"] == image["RootDeviceName"]:
            least = mapping["Ebs"]["VolumeSize"]
            if root_gib is not None and root_gib < least:
                raise Hopeless(f"{image['ImageId']} needs a disk of {least} GiB. Raise disk=")
            disk |= {"VolumeType": "gp3", "VolumeSize": root_gib or least + _SPARE_GIB}
        disks.append({"DeviceName": mapping["DeviceName"], "Ebs": disk})
    return disks


def _subnet(found: dict[str, Any], request: EC2Request) -> Subnet:
    public = found["MapPublicIpOnLaunch"] if request.public_ip is None else request.public_ip
    return Subnet(
        found["SubnetId"], found["AvailabilityZone"], found["VpcId"], found["CidrBlock"], public
    )
