"""A stand-in for AWS: moto's server on loopback, behind a door that tests can watch and jam.

The door lets in only what the IAM policy in the docs allows.
"""

import contextlib
import io
import json
import logging
import os
import re
import threading
from pathlib import Path
from urllib.parse import parse_qsl

import boto3
from botocore.config import Config
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

REGION, ZONES = "us-east-1", ("us-east-1a", "us-east-1b")
PRICE, SPOT_PRICE = 1.006, 0.00001  # ours and moto's
NEWEST, FOR_ARM, PLAIN = "ami-000000a2", "ami-000000b1", "ami-000000c1"
_X86, _ARM = (
    "Deep Learning OSS Nvidia Driver AMI GPU",
    "Deep Learning ARM64 AMI OSS Nvidia Driver GPU",
)
_IMAGES = {
    "ami-000000a1": (f"{_X86} PyTorch 2.9 (Ubuntu 24.04) 20261201", "x86_64"),
    NEWEST: (f"{_X86} PyTorch 2.12 (Ubuntu 24.04) 20261120", "x86_64"),
    "ami-000000a3": (f"{_X86} PyTorch 2.12 (Ubuntu 24.04) 20260720", "x86_64"),
    "ami-000000a4": (f"{_X86} PyTorch 2.13 (Amazon Linux 2023) 20261120", "x86_64"),
    FOR_ARM: (f"{_ARM} PyTorch 2.12 (Ubuntu 24.04) 20261122", "arm64"),
    PLAIN: ("al2023-ami-2023.9-x86_64-20261101", "x86_64"),
}
_OURS = "the-test"  # the access key with which the test itself calls


class Aws:
    """`hooks[action](arguments, proceed)` answers in moto's place, and `calls` has each call."""

    def __init__(self, moto):
        self._moto, self._lock = moto, threading.Lock()
        self._ended, self._shut_down = set(), set()
        self.calls, self.hooks, self.subnets = [], {}, []
        self.own_address = "203.0.113.7"
        guide = Path(__file__).parents[1] / "docs/guides/ec2.md"
        policy = guide.read_text().split("```json")[1]
        statements = json.loads(policy.partition("```")[0])["Statement"]
        self._allowed = {action for each in statements for action in each["Action"]}

    def __call__(self, environ, start_response):
        request = Request(environ)
        if request.path == "/checkip":
            self.calls.append(("checkip", {}))
            return Response(f"{self.own_address}\n")(environ, start_response)
        body, target = request.get_data(), request.headers.get("X-Amz-Target")
        arguments = json.loads(body) if target else dict(parse_qsl(body.decode()))
        action = target.partition(".")[2] if target else arguments["Action"]

        def proceed():
            if action == "GetProducts":  # which moto lacks
                return price_list(PRICE)
            with self._lock:
                if action == "TerminateInstances" and arguments["InstanceId.1"] in self._ended:
                    return Response("<TerminateInstancesResponse/>")  # AWS allows a repeat
                fresh = {**environ, "wsgi.input": io.BytesIO(body)}
                response = Response.from_app(self._moto, fresh, buffered=True)
                if response.status_code == 200:
                    if action == "TerminateInstances":
                        self._note_end(arguments["InstanceId.1"])
                    self.after(action, arguments, response.get_data(as_text=True))
                return response

        if f"Credential={_OURS}/" in request.headers["Authorization"]:
            return proceed()(environ, start_response)
        self.calls.append((action, arguments))
        if f"{'pricing' if target else 'ec2'}:{action}" not in self._allowed:
            return error("UnauthorizedOperation", 403)(environ, start_response)
        hook = self.hooks.get(action, lambda *_: proceed())
        return hook(arguments, proceed)(environ, start_response)

    def after(self, action, arguments, answer):
        """Called once moto has done it, and before the caller hears so."""

    def _note_end(self, instance):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.ec2 import ec2_backends

        self._ended.add(instance)
        if instance in self._shut_down:
            reason = ec2_backends[DEFAULT_ACCOUNT_ID][REGION].get_instance(instance).state_reason
            reason.code = reason.message = "Client.InstanceInitiatedShutdown"

    def set_up(self):
        """Our private subnets become the default ones, since moto's give out real addresses."""
        keys = {"aws_access_key_id": _OURS, "aws_secret_access_key": "none"}
        self.ec2 = ec2 = boto3.Session(**keys).client("ec2", config=Config(read_timeout=120))
        for subnet in ec2.describe_subnets()["Subnets"]:
            ec2.delete_subnet(SubnetId=subnet["SubnetId"])
        self.vpc = ec2.create_vpc(CidrBlock="10.77.0.0/16")["Vpc"]["VpcId"]
        for zone, block in zip(ZONES, ("10.77.1.0/25", "10.77.1.128/25"), strict=True):
            made = ec2.create_subnet(VpcId=self.vpc, CidrBlock=block, AvailabilityZone=zone)
            self.subnets.append(made["Subnet"]["SubnetId"])
            ec2.modify_subnet_attribute(
                SubnetId=self.subnets[-1], MapPublicIpOnLaunch={"Value": False}
            )

    def asked(self, action):
        return [arguments for name, arguments in self.calls if name == action]

    def running(self):
        where = [{"Name": "instance-state-name", "Values": ["pending", "running", "stopped"]}]
        reservations = self.ec2.describe_instances(Filters=where)["Reservations"]
        return {i["InstanceId"]: i for each in reservations for i in each["Instances"]}

    def groups(self):
        where = [{"Name": "tag-key", "Values": ["clustersession:session"]}]
        return self.ec2.describe_security_groups(Filters=where)["SecurityGroups"]

    def owned(self):
        return [*self.running(), *(group["GroupId"] for group in self.groups())]

    def terminate(self, instance):
        self.ec2.terminate_instances(InstanceIds=[instance])

    def shut_down(self, instance):
        """From inside, for which AWS gives another reason."""
        self._shut_down.add(instance)
        self.terminate(instance)


def error(code, status=400, message="As the test wishes."):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(f"<Response><Errors>{body}</Errors></Response>", status)


def price_list(*prices):
    terms = ({"t": {"priceDimensions": {"d": {"pricePerUnit": {"USD": str(p)}}}}} for p in prices)
    products = [json.dumps({"terms": {"OnDemand": each}}) for each in terms]
    return Response(json.dumps({"PriceList": products}))


def tags(resource):
    return {tag["Key"]: tag["Value"] for tag in resource["Tags"]}


def marks(kind, session, owner):
    """The tagging of a session that is not stored here."""
    marks = {"session": f"id-of-{session}", "name": session, "owner": owner}
    listed = [{"Key": f"clustersession:{key}", "Value": value} for key, value in marks.items()]
    return [{"ResourceType": kind, "Tags": listed}]


def rules(group):
    return {
        (rule["IpProtocol"], rule.get("FromPort"), source.get("CidrIp") or source["GroupId"])
        for rule in group["IpPermissions"]
        for source in (*rule["IpRanges"], *rule["UserIdGroupPairs"])
    }


def make_role(name):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.iam import iam_backends

    return iam_backends[DEFAULT_ACCOUNT_ID]["aws"].create_instance_profile(name, "/", []).arn


def instance_ids(text):
    return list(dict.fromkeys(re.findall(r"\bi-[0-9a-f]{8,}", text)))


def keep_from_aws(monkeypatch, endpoint):
    """No credentials or settings of the machine's, and no way to its metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "CLUSTERSESSION_CHECKIP_URL": f"{endpoint}/checkip",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def serving(monkeypatch, folder, kind=Aws):
    images = [
        {"ami_id": id, "name": name, "architecture": processor, "public": True}
        | {"owner_id": "898082745236", "creation_date": f"{name[-8:]}T00:00:00Z"}
        for id, (name, processor) in _IMAGES.items()
    ]
    (folder / ".images.json").write_text(json.dumps(images))
    monkeypatch.setenv("MOTO_AMIS_PATH", str(folder / ".images.json"))  # read on import
    from moto.ec2 import ec2_backends
    from moto.moto_server.werkzeug_app import create_backend_app

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    aws = kind(create_backend_app("ec2"))
    server = make_server("127.0.0.1", 0, aws, threaded=True)
    keep_from_aws(monkeypatch, f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        aws.set_up()
        yield aws
    finally:
        server.shutdown()
        server.server_close()
        ec2_backends.reset()
