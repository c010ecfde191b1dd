"""A session's settings once they are checked, and the tags that mark what it owns."""

from dataclasses import dataclass
from typing import Any

from clustersession.providers.resources import this_owner

SESSION_TAG, NAME_TAG = "clustersession:session", "clustersession:name"
NODE_TAG, OWNER_TAG = "clustersession:node", "clustersession:owner"
# Written to the session's folder before anything is made. It stays, to show `gc` where to look.
VPC_FILE = "ec2-vpc"


@dataclass(frozen=True)
class EC2Request:
    session: str
    id: str
    auto_replace: bool
    instance_type: str
    region: str
    image: str | None
    spot: bool
    fallback: bool
    max_cost: float | None
    hourly_price: float | None
    disk: int | None  # GiB
    subnet: list[str]
    zones: list[str]
    security_groups: list[str]
    ssh_from: list[str]
    public_ip: bool | None
    jump: str | None
    config: str | None
    user: str | None
    role: str | None
    aws_profile: str | None
    efa: bool
    capacity_timeout: float
    boot_timeout: float
    tags: dict[str, str]
    launch: dict[str, Any]

    def tagging(self, *kinds: str, node: str | None = None) -> list[dict[str, Any]]:
        """For the call that makes the resources, so that none ever exists without them."""
        tags = {
            "Name": f"{self.session} {node}" if node else self.session,
            **self.tags,
            SESSION_TAG: self.id,
            NAME_TAG: self.session,
            OWNER_TAG: this_owner(),
            **({NODE_TAG: node} if node else {}),
        }
        listed = [{"Key": key, "Value": value} for key, value in tags.items()]
        return [{"ResourceType": kind, "Tags": listed} for kind in kinds]


def tags_of(resource: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", ())}
