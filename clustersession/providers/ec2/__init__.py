"""Nodes from Amazon EC2. Nothing here imports boto3 until it is needed."""

import importlib.util
import ipaddress
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from clustersession.model import checks
from clustersession.model.durations import Duration, seconds
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_bytes
from clustersession.model.specs import SessionSpec
from clustersession.providers import Desk, Provider
from clustersession.providers.ssh import config_path

Names = str | Sequence[str]

_GIB = 1 << 30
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
_OURS = (
    *("MinCount", "MaxCount", "ClientToken", "TagSpecifications", "UserData", "InstanceType"),
    *("InstanceInitiatedShutdownBehavior", "DisableApiTermination", "InstanceMarketOptions"),
)


@dataclass
class EC2:
    """One instance for each node, with your usual AWS credentials.

    `image` is by default the newest Deep Learning AMI with PyTorch. `fallback` takes on-demand
    instances where there is no `spot` one. `max_cost` and `hourly_price` are in US dollars.
    `ssh_from` are the address ranges that may log in, and `launch` has more for RunInstances.
    """

    name: ClassVar[str] = "ec2"
    idle_timeout: ClassVar[float] = 3600.0
    _: KW_ONLY
    instance_type: str
    region: str | None = None
    image: str | None = None
    spot: bool = False
    fallback: bool = False
    max_cost: float | str | None = None
    hourly_price: float | str | None = None
    disk: int | str | None = None
    subnet: Names | None = None
    zones: Names | None = None
    security_groups: Names | None = None
    ssh_from: Names | None = None
    public_ip: bool | None = None
    jump: str | None = None
    config: checks.PathLike | None = None
    user: str | None = None
    role: str | None = None
    aws_profile: str | None = None
    capacity_timeout: Duration = 600.0
    boot_timeout: Duration = 600.0
    tags: Mapping[str, str] = field(default_factory=dict)
    launch: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked("instance_type", self.instance_type)
        for name in ("region", "image", "role", "user", "jump", "aws_profile"):
            if getattr(self, name) is not None:
                checked(name, getattr(self, name))
        for name in ("subnet", "zones", "security_groups"):
            setattr(self, name, [checked(name, v) for v in _listed(getattr(self, name), name)])
        self.ssh_from = [_range(each) for each in _listed(self.ssh_from, "ssh_from")]
        self.max_cost = _dollars(self.max_cost, "max_cost")
        self.hourly_price = _dollars(self.hourly_price, "hourly_price")
        if self.disk is not None:
            self.disk = math.ceil(size_in_bytes(self.disk, "disk", _GIB) / _GIB)
        self.capacity_timeout = seconds(self.capacity_timeout, "capacity_timeout")
        self.boot_timeout = seconds(self.boot_timeout, "boot_timeout")
        self.config = config_path(self.config)
        self.tags, self.launch = _tags(self.tags), _launch(self.launch)
        self._check_switches()
        # Fixed now, since a later controller may be started from a shell with other variables.
        if self.aws_profile is None and "AWS_ACCESS_KEY_ID" not in os.environ:
            self.aws_profile = os.environ.get("AWS_PROFILE") or None
        if self.region is None:
            self.region = default_region(self.aws_profile)

    def capacity(self, session: SessionSpec) -> None:
        need_boto3()
        if self.region is None:
            raise BadInput("No AWS region is set. Pass region='us-east-1', or run `aws configure`.")
        for program in ("ssh", "ssh-keygen"):
            checks.program_on_path(program, "OpenSSH's")

    def connect(self, session: SessionSpec, desk: Desk) -> Provider:
        from clustersession.providers.ec2.provider import EC2Provider
        from clustersession.providers.ec2.request import EC2Request

        request = EC2Request(session.name, desk.session_id, session.auto_replace, **vars(self))
        return EC2Provider(request, desk)

    def _check_switches(self) -> None:
        for name in ("spot", "fallback", *["public_ip"] * (self.public_ip is not None)):
            if not isinstance(getattr(self, name), bool):
                raise BadInput(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.fallback and not self.spot:
            raise BadInput("fallback is from spot to on-demand instances, so it needs spot too.")
        if self.security_groups and self.ssh_from:
            raise BadInput(
                "ssh_from is for the group that the session makes. With security_groups it makes "
                "none and changes none, so admit the range in one of those."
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


def _listed(value: object, what: str) -> Sequence[str]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return () if value is None else checks.words(value, what)


def _range(text: str) -> str:
    try:
        return str(ipaddress.IPv4Network(text, strict=False))
    except ValueError:
        raise BadInput(
            f"ssh_from must be an IPv4 address or a range such as '203.0.113.0/24', not {text!r}."
        ) from None


def _dollars(value: object, what: str) -> float | None:
    if value is None:
        return None
    try:
        amount = float(str(value).strip().removeprefix("$"))
    except ValueError:
        amount = math.nan
    if not 0 < amount < math.inf:
        raise BadInput(f"{what} must be US dollars above zero, such as 12.50, not {value!r}.")
    return amount


def _tags(tags: object) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise BadInput(f"tags must be a dict of names and values, not {tags!r}.")
    for name in map(str, tags):
        if name.lower().startswith(("aws:", "clustersession:")):
            raise BadInput(f"The tag {name!r} has a reserved prefix; choose another name.")
    return {str(name): str(value) for name, value in tags.items()}


def _launch(launch: object) -> dict[str, Any]:
    if not isinstance(launch, Mapping):
        raise BadInput(f"launch must be a dict of arguments for RunInstances, not {launch!r}.")
    if ours := next((name for name in launch if name in _OURS), None):
        raise BadInput(f"{ours} cannot be in launch: the session sets it itself.")
    return dict(launch)


PLUGIN = EC2
