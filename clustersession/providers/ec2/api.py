"""Calls to AWS, off the event loop, and a sentence for each way in which they fail."""

import asyncio
import random
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from clustersession.model.errors import BadInput, ClusterError, Hopeless
from clustersession.providers import TransientError

_THREADS = 32  # enough that a call to terminate never waits behind the launches
_TRIES = 4
_MOST_QUOTED = 200
_BACKOFF_SECONDS = 0.25
_PRICING_REGION = "us-east-1"  # it has the prices of the others too
# botocore's own retries would hide a lack of capacity, which is an HTTP 500, and try it again.
_CONFIG = Config(
    retries={"total_max_attempts": 1},
    connect_timeout=10,
    read_timeout=30,
    max_pool_connections=_THREADS,
)
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException")
_NO_CAPACITY = (
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "InsufficientHostCapacity"),
    *("InsufficientFreeAddressesInSubnet", "InsufficientVolumeCapacity", "SpotMaxPriceTooLow"),
    "UnfulfillableCapacity",
)
_NOT_IN_ZONE = "in your requested Availability Zone"  # its code, Unsupported, has other causes too
_NO_ANSWER = (
    *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
    ResponseParserError,  # a proxy's own page, say
)
_BAD_CREDENTIALS = (
    *("AuthFailure", "ExpiredToken", "ExpiredTokenException", "RequestExpired"),
    *("InvalidClientTokenId", "SignatureDoesNotMatch", "UnrecognizedClientException"),
)
_FORBIDDEN = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException")
_SIGN_IN = "Run `aws configure` or `aws sso login`, or pass aws_profile="


class AwsError(Hopeless):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class NoCapacity(AwsError):
    """This zone has no such instance to give. Another zone may."""


class OverQuota(AwsError):
    pass


class BadCredentials(AwsError):
    pass


class AwsApi:
    def __init__(self, region: str, profile: str | None) -> None:
        self.region, self.profile = region, profile
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS)

    async def call(self, action: str, service: str = "ec2", **arguments: Any) -> dict[str, Any]:
        """Tried again with the very same arguments, so a ClientToken makes it happen once."""
        loop, tries = asyncio.get_running_loop(), 1
        while True:
            try:
                return await loop.run_in_executor(
                    self._threads, self._call, service, action, arguments
                )
            except TransientError:
                if tries == _TRIES:
                    raise
                await asyncio.sleep(random.uniform(1, 2) * _BACKOFF_SECONDS * 2 ** (tries - 1))
                tries += 1

    async def find(
        self, action: str, key: str, where: Mapping[str, Sequence[str]], **arguments: Any
    ) -> list[dict[str, Any]]:
        """What is under `key`, on every page."""
        if filters := [{"Name": name, "Values": list(v)} for name, v in where.items() if v]:
            arguments["Filters"] = filters
        found = []
        while True:
            page = await self.call(action, **arguments)
            found += page.get(key, [])
            if not page.get("NextToken"):
                return found
            arguments["NextToken"] = page["NextToken"]

    async def instances(self, where: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
        reservations = await self.find("describe_instances", "Reservations", where)
        return [instance for each in reservations for instance in each["Instances"]]

    def client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                region = _PRICING_REGION if service == "pricing" else self.region
                session = boto3.Session(profile_name=self.profile, region_name=region)
                self._clients[service] = session.client(service, config=_CONFIG)
            return self._clients[service]

    def _call(self, service: str, action: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = getattr(self.client(service), action)(**arguments)
        except exceptions.ClientError as error:
            failure = _refusal(error, service, self.region)
        except _NO_ANSWER as error:
            failure = TransientError(f"AWS does not answer ({_plain(error)[:_MOST_QUOTED]})")
        except exceptions.ParamValidationError as error:
            failure = AwsError(f"boto3 refused the call ({_plain(error)}). Check launch=")
        # The second is what botocore raises if renewed credentials have expired too.
        except (exceptions.BotoCoreError, RuntimeError) as error:
            failure = BadCredentials(f"there are no AWS credentials ({_plain(error)}). {_SIGN_IN}")
        else:
            return answer
        if isinstance(failure, BadCredentials):
            with self._lock:  # so that the next call reads those that the user has renewed
                self._clients.pop(service, None)
        raise failure


def configured_region(profile: str | None) -> str | None:
    try:
        region: str | None = boto3.Session(profile_name=profile).region_name
    except exceptions.BotoCoreError as error:
        raise BadInput(f"Cannot read your AWS settings: {_plain(error)}. {_SIGN_IN}.") from None
    return region or None


def _refusal(error: Any, service: str, region: str) -> ClusterError:
    details, action = error.response.get("Error", {}), error.operation_name
    code = details.get("Code") or "no code"
    # What follows that is a long blob, which only an administrator can decode.
    said = _plain(details.get("Message") or "").partition(" Encoded authorization")[0].rstrip(".")
    if code in _NO_CAPACITY or _NOT_IN_ZONE in said:
        return NoCapacity(said, code)
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code in _THROTTLED or status >= 500:
        return TransientError(f"AWS is too busy for {action} ({code})")
    if code.endswith(("LimitExceeded", "CountExceeded")):
        advice = "Ask for less, or raise the quota in AWS's Service Quotas console"
        return OverQuota(f"your quota in {region} is too small ({code}: {said}). {advice}", code)
    if code in _BAD_CREDENTIALS:
        return BadCredentials(f"AWS refused your credentials ({code}: {said}). {_SIGN_IN}", code)
    if code in _FORBIDDEN:
        advice = "docs/guides/ec2.md has the IAM policy that is needed"
        return AwsError(f"you are not allowed {service}:{action} ({said}). {advice}", code)
    return AwsError(f"AWS refused {action} in {region} ({code}: {said})", code)


def _plain(said: object) -> str:
    return " ".join(str(said).split()).rstrip(".")
