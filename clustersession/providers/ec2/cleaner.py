"""Where `gc` looks on EC2. Importing this does not import boto3."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clustersession.model.errors import BadInput, ClusterError
from clustersession.providers.ec2.request import VPC_FILE
from clustersession.providers.ec2.settings import checked, default_region, need_boto3
from clustersession.providers.options import option
from clustersession.providers.resources import Resource, StoredSession

if TYPE_CHECKING:
    from clustersession.providers.ec2.api import AwsApi


@dataclass
class EC2Cleaner:
    region: Sequence[str] = field(
        default=(), metadata=option("Default: yours, and your sessions'.")
    )
    all_regions: bool = field(
        default=False, metadata=option("Look in every region of the account.")
    )
    aws_profile: str | None = field(
        default=None, metadata=option("Default: yours, and your sessions'.", metavar="NAME")
    )

    def __post_init__(self) -> None:
        # Each resource is found once, even if two profiles are of one account.
        self._found_with: dict[Resource, AwsApi] = {}

    async def find(
        self, sessions: Sequence[StoredSession], failed: Callable[[str], None]
    ) -> list[Resource]:
        need_boto3()
        from clustersession.providers.ec2 import cleanup
        from clustersession.providers.ec2.api import AwsApi

        async def search(region: str, profile: str | None, all_regions: bool) -> None:
            api = AwsApi(region, profile)
            try:
                if all_regions:
                    regions = await cleanup.regions(api)
                    await asyncio.gather(*(search(each, profile, False) for each in regions))
                else:
                    self._found_with.update(dict.fromkeys(await cleanup.find(api), api))
            except ClusterError as error:
                as_profile = f" as {profile}" if profile else ""
                failed(f"Cannot look in {region}{as_profile}: {error}.")

        places = self._regions_and_profiles(sessions)
        if self.all_regions:  # One region of each profile is enough to list the others.
            one_region = {profile: region for region, profile in places}
            places = {(region, profile) for profile, region in one_region.items()}
        await asyncio.gather(*(search(*place, self.all_regions) for place in places))
        return list(self._found_with)

    async def remove(self, resource: Resource) -> str | None:
        from clustersession.providers.ec2 import cleanup

        if await cleanup.remove(self._found_with[resource], resource):
            return None
        return "a security group costs nothing, and can go once its instances have shut down"

    def _regions_and_profiles(
        self, sessions: Sequence[StoredSession]
    ) -> set[tuple[str, str | None]]:
        profile = self.aws_profile
        if self.region:
            return {(checked("region", region), profile) for region in self.region}
        # A session that made nothing is left out, or its mistyped region would fail every run.
        used = (each.settings for each in sessions if (each.folder / VPC_FILE).exists())
        places = {(settings["region"], profile or settings["aws_profile"]) for settings in used}
        if usual := default_region(profile):
            places.add((usual, profile))
        if not places:
            raise BadInput("No AWS region is set. Pass --region, or run `aws configure`.")
        return places
