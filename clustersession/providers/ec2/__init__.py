"""Nodes from Amazon EC2. Nothing here imports boto3 until it is needed."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from clustersession.model import checks
from clustersession.model.durations import Duration, seconds
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_bytes
from clustersession.model.specs import SessionSpec
from clustersession.providers import Desk, Provider
from clustersession.providers.ec2.cleaner import EC2Cleaner
from clustersession.providers.ec2.settings import (
    address_range,
    checked,
    checked_launch,
    checked_tags,
    default_region,
    dollars,
    listed,
    need_boto3,
)
from clustersession.providers.options import option
from clustersession.providers.resources import Cleaner
from clustersession.providers.ssh import CONFIG, config_path

Names = str | Sequence[str]

_GIB = 1 << 30


@dataclass
class EC2:
    """One instance for each node, with your usual AWS credentials.

    `image` is by default the newest Deep Learning AMI with PyTorch. `fallback` takes on-demand
    instances where there is no `spot` one. `max_cost` and `hourly_price` are in US dollars.
    `ssh_from` are the address ranges that may log in, and `launch` has more for RunInstances.
    `efa` gives the instances an Elastic Fabric Adapter, and keeps them in one zone.
    """

    name: ClassVar[str] = "ec2"
    title: ClassVar[str] = "Amazon EC2"
    cleaner: ClassVar[type[Cleaner]] = EC2Cleaner
    idle_timeout: ClassVar[float] = 3600.0
    _: KW_ONLY
    instance_type: str = field(
        metadata=option("Such as g5.xlarge.", hint="g5.xlarge", main=True, selects=True)
    )
    region: str | None = field(
        default=None,
        metadata=option(
            "Default: that of your AWS settings.", hint="as in your AWS settings", main=True
        ),
    )
    image: str | None = field(
        default=None,
        metadata=option(
            "An AMI. Default: the newest with PyTorch.", hint="the newest with PyTorch"
        ),
    )
    spot: bool = field(
        default=False, metadata=option("Spot instances.", label="Spot instances", main=True)
    )
    fallback: bool = field(
        default=False,
        metadata=option("On-demand where spot has none.", label="On-demand if there is no spot"),
    )
    max_cost: float | str | None = field(
        default=None,
        metadata=option(
            "Checkpoint and stop at this sum.",
            label="Stop at a cost of",
            hint="US dollars",
            metavar="DOLLARS",
            main=True,
        ),
    )
    hourly_price: float | str | None = field(
        default=None, metadata=option("In place of AWS's price list.", metavar="DOLLARS")
    )
    disk: int | str | None = field(
        default=None,
        metadata=option(
            "Each node's disk, such as 200G.",
            label="Disk a node",
            hint="such as 200G",
            metavar="SIZE",
        ),
    )
    subnet: Names | None = field(
        default=None,
        metadata=option(
            "Default: those of the default VPC.",
            label="Subnets",
            hint="those of the default VPC",
            metavar="IDS",
        ),
    )
    zones: Names | None = field(default=None, metadata=option("The zones to try, in order."))
    security_groups: Names | None = field(
        default=None,
        metadata=option(
            "In place of the session's own.", hint="one of the session's own", metavar="IDS"
        ),
    )
    ssh_from: Names | None = field(
        default=None,
        metadata=option(
            "Who may log in. Default: this host.",
            label="Admit SSH from",
            hint="this machine",
            metavar="RANGES",
        ),
    )
    public_ip: bool | None = field(
        default=None, metadata=option("Default: as the subnet has it.", label="Public addresses")
    )
    jump: str | None = field(
        default=None,
        metadata=option(
            "Reach the instances through this host.",
            label="Jump host",
            hint="me@bastion",
            metavar="HOST",
        ),
    )
    config: checks.PathLike | None = field(default=None, metadata=CONFIG)
    user: str | None = field(
        default=None, metadata=option("Who logs in. Default: the image's usual user.")
    )
    role: str | None = field(
        default=None,
        metadata=option("The instances' IAM instance profile.", label="Instance profile"),
    )
    aws_profile: str | None = field(
        default=None,
        metadata=option(
            "Whose credentials to use.",
            label="AWS profile",
            hint="your usual credentials",
            metavar="NAME",
        ),
    )
    efa: bool = field(
        default=False,
        metadata=option("A fast network for NCCL, in one zone.", label="Elastic Fabric Adapter"),
    )
    capacity_timeout: Duration = field(
        default=600.0, metadata=option("How long to wait for capacity.", hint="10m", metavar="TIME")
    )
    boot_timeout: Duration = field(
        default=600.0, metadata=option("How long to wait for SSH.", hint="10m", metavar="TIME")
    )
    tags: Mapping[str, str] = field(
        default_factory=dict,
        metadata=option("A tag for everything that is made.", hint="team=vision"),
    )
    launch: Mapping[str, Any] = field(
        default_factory=dict,
        metadata=option(
            "More arguments for RunInstances.",
            label="More for RunInstances",
            hint="a JSON object",
            metavar="JSON",
        ),
    )

    def __post_init__(self) -> None:
        checked("instance_type", self.instance_type)
        for name in ("region", "image", "role", "user", "jump", "aws_profile"):
            if getattr(self, name) is not None:
                checked(name, getattr(self, name))
        for name in ("subnet", "zones", "security_groups"):
            setattr(self, name, [checked(name, v) for v in listed(getattr(self, name), name)])
        self.ssh_from = [address_range(each) for each in listed(self.ssh_from, "ssh_from")]
        self.max_cost = dollars(self.max_cost, "max_cost")
        self.hourly_price = dollars(self.hourly_price, "hourly_price")
        if self.disk is not None:
            self.disk = math.ceil(size_in_bytes(self.disk, "disk", _GIB) / _GIB)
        self.capacity_timeout = seconds(self.capacity_timeout, "capacity_timeout")
        self.boot_timeout = seconds(self.boot_timeout, "boot_timeout")
        self.config = config_path(self.config)
        self.tags, self.launch = checked_tags(self.tags), checked_launch(self.launch)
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
        switches = {"spot": self.spot, "fallback": self.fallback, "efa": self.efa}
        if self.public_ip is not None:
            switches["public_ip"] = self.public_ip
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise BadInput(f"{name} must be true or false, not {value!r}.")
        if self.fallback and not self.spot:
            raise BadInput("fallback is from spot to on-demand instances, so it needs spot too.")
        if self.security_groups and self.ssh_from:
            raise BadInput(
                "ssh_from is for the group that the session makes. With security_groups it makes "
                "none and changes none, so admit the range in one of those."
            )


PLUGIN = EC2
