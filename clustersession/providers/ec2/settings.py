"""Checks of the EC2 provider's settings, made without any call to AWS."""

import importlib.util
import ipaddress
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from clustersession.model import checks
from clustersession.model.errors import BadInput

_FORMS = {
    "instance_type": (r"[a-z][a-z0-9-]*\.[a-z0-9-]+", "g5.xlarge"),
    "region": (r"[a-z]+(-[a-z]+)+-\d+", "us-east-1"),
    "image": (r"ami-[0-9a-f]+", "ami-0123456789abcdef0"),
    "subnet": (r"subnet-[0-9a-f]+", "subnet-0123456789abcdef0"),
    "zones": (r"[a-z]+(-[a-z]+)+-\d+[a-z0-9-]*[a-z]", "us-east-1a"),
    "security_groups": (r"sg-[0-9a-f]+", "sg-0123456789abcdef0"),
    "role": (r"[\w+=,.@:/-]+", "my-instance-profile"),
    "user": (r"[a-z_][a-z0-9_-]*", "ubuntu"),
    "jump": (r"\w[\w.@:,\[\]-]*", "me@bastion.example.org"),
    "aws_profile": (r"\S(.*\S)?", "research"),
}
# With any of these changed, an instance could be lost track of, or outlive its session.
_RESERVED_ARGUMENTS = (
    *("MinCount", "MaxCount", "ClientToken", "TagSpecifications", "UserData", "InstanceType"),
    *("InstanceInitiatedShutdownBehavior", "DisableApiTermination", "InstanceMarketOptions"),
)


def need_boto3() -> None:
    if importlib.util.find_spec("boto3") is None:
        raise BadInput("EC2 needs boto3. Install it with: pip install boto3")


def default_region(aws_profile: str | None) -> str | None:
    """As the AWS command line finds it, which unlike boto3 also reads AWS_REGION."""
    if region := os.environ.get("AWS_REGION"):
        return region
    need_boto3()
    from clustersession.providers.ec2.api import configured_region

    return configured_region(aws_profile)


def checked(name: str, value: object) -> str:
    pattern, example = _FORMS[name]
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise BadInput(f"{name} must look like {example!r}, not {value!r}.")
    return value


def listed(value: object, what: str) -> Sequence[str]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return () if value is None else checks.words(value, what)


def address_range(text: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text, strict=False))
    except ValueError:
        raise BadInput(
            f"ssh_from must be an IPv4 address or a range such as '203.0.113.0/24', not {text!r}."
        ) from None


def dollars(value: object, what: str) -> float | None:
    if value is None:
        return None
    try:
        amount = float(str(value).strip().removeprefix("$"))
    except ValueError:
        amount = math.nan
    if not 0 < amount < math.inf:
        raise BadInput(f"{what} must be US dollars above zero, such as 12.50, not {value!r}.")
    return amount


def checked_tags(tags: object) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise BadInput(f"tags must be a dict of names and values, not {tags!r}.")
    for name in map(str, tags):
        if name.lower().startswith(("aws:", "clustersession:")):
            raise BadInput(f"The tag {name!r} has a reserved prefix; choose another name.")
    return {str(name): str(value) for name, value in tags.items()}


def checked_launch(launch: object) -> dict[str, Any]:
    if not isinstance(launch, Mapping):
        raise BadInput(f"launch must be a dict of arguments for RunInstances, not {launch!r}.")
    if ours := next((name for name in launch if name in _RESERVED_ARGUMENTS), None):
        raise BadInput(f"{ours} cannot be in launch: the session sets it itself.")
    return dict(launch)
