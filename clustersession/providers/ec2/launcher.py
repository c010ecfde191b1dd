"""Gets one instance: in the first zone that has room, and on demand where spot has none."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from clustersession.model.errors import ClusterError, Hopeless
from clustersession.providers import Desk
from clustersession.providers.ec2 import lookup, scripts
from clustersession.providers.ec2.access import Access, Keys
from clustersession.providers.ec2.api import Api, AwsError, NoRoom, OverQuota, Passing
from clustersession.providers.ec2.firewall import Firewall
from clustersession.providers.ec2.request import EC2Request

_AT_ONCE = 5  # as many calls to RunInstances as AWS takes in a burst
_PRICE_SECONDS = 600.0
_SPOT = {
    "MarketType": "spot",
    "SpotOptions": {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"},
}


@dataclass(frozen=True)
class Ground:
    """What all of the session's instances stand on."""

    image: lookup.Image
    subnets: list[lookup.Subnet]
    firewall: Firewall
    keys: Keys


@dataclass(frozen=True)
class Launched:
    id: str
    price: float | None


class InstanceLauncher:
    def __init__(self, api: Api, request: EC2Request, access: Access, desk: Desk) -> None:
        self._api, self._request, self._access, self._desk = api, request, access, desk
        self._ground: asyncio.Task[Ground] | None = None
        self._calls: dict[str, asyncio.Task[str]] = {}  # each node's last
        self._prices: dict[str | None, tuple[float, asyncio.Task[float | None]]] = {}
        self._last_prices: dict[str | None, float] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.zone: str | None = None  # where the others are; traffic between zones is paid for

    async def ground(self) -> Ground:
        if self._ground is None or (self._ground.done() and self._ground.exception()):
            self._ground = _owned(self._prepare())
        return await asyncio.shield(self._ground)

    async def launch(self, node: str, deadline: Callable[[float | None], float | None]) -> Launched:
        """One round of the zones. `deadline` says when an instance at some price must end."""
        request, ground = self._request, await self.ground()
        full: dict[str, None] = {}
        over_quota: dict[bool, OverQuota] = {}
        for spot, subnet in self._choices(ground):
            if spot in over_quota:
                continue
            price = await self.price(subnet.zone if spot else None)
            data = scripts.user_data(ground.image.user, ground.keys, deadline(price))
            try:
                instance = await self._run(node, self._arguments(ground, node, spot, subnet, data))
            except NoRoom as error:
                full[f"{subnet.zone} ({error.code})"] = None
                self._desk.notice(node, self._no_room(full), None)
            except OverQuota as error:  # spot has a quota of its own
                over_quota[spot] = error
            else:
                self.zone = self.zone or subnet.zone
                if request.spot and not spot:
                    message = f"{node} is an on-demand instance, since no spot one could be had."
                    self._desk.note("on_demand", message)
                return Launched(instance, price)
        quotas = list(over_quota.values())[-1:]
        if not full:
            raise quotas[0]
        raise NoRoom(", and ".join([self._no_room(full), *map(str, quotas)]))

    async def outcome(self, node: str) -> str | None:
        """The instance of the node's last call, which goes on even if the launch is cancelled."""
        if (call := self._calls.get(node)) is None:
            return None
        await asyncio.wait([call])
        del self._calls[node]
        return None if call.exception() else call.result()

    async def price(self, spot_zone: str | None) -> float | None:
        if self._request.hourly_price:
            return self._request.hourly_price
        since, task = self._prices.get(spot_zone, (0.0, None))
        failed = task and task.done() and task.exception()
        if task is None or failed or time.monotonic() - since > _PRICE_SECONDS:
            task = _owned(self._look_up_price(spot_zone))
            self._prices[spot_zone] = time.monotonic(), task
        return await asyncio.shield(task)

    async def close(self) -> None:
        """A group that is being made must exist before it can be swept up."""
        if self._ground and self._access.image:
            await asyncio.wait([self._ground])
        elif self._ground:
            self._ground.cancel()

    async def _prepare(self) -> Ground:
        api, request = self._api, self._request
        if self._access.image:
            await lookup.check_account(api, self._access.vpc)
        image = await lookup.find_image(api, request, self._access.image or request.image)
        subnets = await lookup.find_subnets(api, request)
        keys = await self._access.prepare(image.id, image.user, subnets[0].vpc)
        firewall = Firewall(api, request, subnets)
        await firewall.build()
        return Ground(image, subnets, firewall, keys)

    async def _look_up_price(self, spot_zone: str | None) -> float | None:
        api, kind = self._api, self._request.instance_type
        try:
            if spot_zone:
                self._last_prices[spot_zone] = await lookup.spot_price(api, kind, spot_zone)
            else:
                self._last_prices[None] = await lookup.on_demand_price(api, kind)
            return self._last_prices[spot_zone]
        except ClusterError as error:
            if spot_zone in self._last_prices:  # better than a node refused, or not counted
                return self._last_prices[spot_zone]
            unknown, advice = f"price of {kind} is unknown ({error})", "Pass it as hourly_price="
            if self._request.max_cost:
                raise Hopeless(f"max_cost cannot be kept, since the {unknown}. {advice}") from None
            self._desk.note("price_unknown", f"The {unknown}, so it is not counted. {advice}.")
            return None

    def _choices(self, ground: Ground) -> Iterator[tuple[bool, lookup.Subnet]]:
        for spot in [self._request.spot, *[False] * self._request.fallback]:
            for subnet in sorted(ground.subnets, key=lambda subnet: subnet.zone != self.zone):
                yield spot, subnet

    def _no_room(self, zones: dict[str, None]) -> str:
        request = self._request
        market = "spot " * (request.spot and not request.fallback)
        return f"AWS has no capacity for a {market}{request.instance_type} in {', '.join(zones)}"

    async def _run(self, node: str, arguments: dict[str, Any]) -> str:
        async def call() -> str:
            made = await self._api.call("run_instances", **arguments)
            return str(made["Instances"][0]["InstanceId"])

        try:
            async with self._turns:
                self._calls[node] = _owned(call())
                return await asyncio.shield(self._calls[node])
        except AwsError as error:
            if error.code == "InvalidGroup.NotFound" and not self._request.security_groups:
                raise Passing("its security group is not listed yet") from None
            raise

    def _arguments(
        self, ground: Ground, node: str, spot: bool, subnet: lookup.Subnet, user_data: str
    ) -> dict[str, Any]:
        request = self._request
        interface = {
            "DeviceIndex": 0,
            "SubnetId": subnet.id,
            "Groups": ground.firewall.groups,
            "AssociatePublicIpAddress": subnet.public,
            "DeleteOnTermination": True,
        }
        tagged = ["instance", "volume", "network-interface", *["spot-instances-request"] * spot]
        arguments = {
            "ImageId": ground.image.id,
            "InstanceType": request.instance_type,
            "MinCount": 1,
            "MaxCount": 1,
            "ClientToken": f"{request.id}-{node}-{secrets.token_hex(8)}",
            "NetworkInterfaces": [interface],
            "BlockDeviceMappings": ground.image.disks,
            "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
            "InstanceInitiatedShutdownBehavior": "terminate",
            "UserData": user_data,
            "TagSpecifications": request.tagging(*tagged, node=node),
        }
        if spot:
            arguments["InstanceMarketOptions"] = _SPOT
        if request.role:
            key = "Arn" if request.role.startswith("arn:") else "Name"
            arguments["IamInstanceProfile"] = {key: request.role}
        return {**arguments, **request.launch}


def _owned(work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
    """Those who wait for it may all have been cancelled, and its failure is then no news."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
