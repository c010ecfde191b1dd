"""The test bed, from its login host."""

import os
import re
import subprocess
from pathlib import Path

import clustersession as cs
from tests.kubernetes import bed as kubernetes

HOSTS = ["n1", "n2", "n3", "n4"]
FOLDER = Path(os.environ.get("TESTBED_DIR", "/nonexistent"))
# Of sessions that share nothing with their client: each host has its own.
PRIVATE = Path("/run/local")


def output(*argv):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def bed(*words):
    return output("testbed", *map(str, words))


def provider(kind, **settings):
    if kind == "local":
        return cs.Local(gpus=0)
    if kind == "ec2":  # which needs the `cloud` fixture
        return cs.EC2(instance_type="g5.xlarge", **settings)
    if kind == "kubernetes":  # which needs the bed of tests/kubernetes
        return cs.Kubernetes(kubernetes.IMAGE, pod=kubernetes.WITH_VOLUME, **settings)
    if kind == "command":
        return cs.Command(["testbed", "on", "{host}"], HOSTS)
    return cs.SSH(HOSTS, **settings) if kind == "ssh" else cs.Slurm(cpus=4, **settings)


def host_of(session, node):
    return session.nodes().set_index("node").host[node]


def queue(columns="%i"):
    return output("squeue", "--noheader", f"--format={columns}").splitlines()


def logins(outcome, host):
    log = (FOLDER / "log" / f"{host}.sshd").read_text()
    return len(re.findall(rf"^{outcome} (password|keyboard-interactive)\S* for ", log, re.M))


def leftovers():
    return {host: listed for host in HOSTS if (listed := bed("ps", host))}
