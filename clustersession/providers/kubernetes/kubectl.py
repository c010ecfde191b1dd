"""Calls to the API server. They go through kubectl, which has the user's credential plug-ins."""

import asyncio
import json
import os
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any
from urllib.parse import urlencode

from clustersession.model.errors import ClusterError
from clustersession.providers.kubernetes.contexts import KubeContext
from clustersession.providers.subprocess_link import SubprocessLink

_CALL_SECONDS = 30.0
_CALLS_AT_ONCE = 8  # each is a process of some 50 MB
_NOISE = re.compile(r"Warning: |[IWE]\d{4} \d\d:|command terminated with exit code")
_NOT_LOGGED_IN = re.compile("must be logged in|provide credentials|getting credentials")


class KubectlError(ClusterError):
    """`reason` is the API server's, such as "NotFound", and empty if it has not answered."""

    def __init__(self, stderr: str) -> None:
        said = " ".join(without_noise(stderr).split()).removeprefix("error: ").rstrip(".")
        self.reason = ""
        if _NOT_LOGGED_IN.search(said):
            self.reason = "Unauthorized"
            said = f"your credentials are not accepted, and may have expired ({said})"
        elif found := re.match(r"Error from server(?: \((\w+)\))?: (.*)", said):
            unnamed = "Forbidden" if "denied the request" in said else "InternalError"
            self.reason, said = found[1] or unnamed, found[2]
        elif re.match(r"The .* is invalid", said):
            self.reason = "Invalid"
        super().__init__(said or "kubectl failed, and said nothing")


def without_noise(stderr: str) -> str:
    return "\n".join(line for line in stderr.splitlines() if not _NOISE.match(line))


class Kubectl:
    """`--raw` spares each call a discovery of the cluster's API, and allows preconditions."""

    def __init__(self, context: KubeContext) -> None:
        self.context = context
        self._slots = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def get(self, path: str, **query: str) -> Any:
        return json.loads(await self.run(["get", "--raw", self._url(path, query)]))

    async def create_pod(self, manifest: Any) -> Any:
        url = self._url("pods", {"fieldValidation": "Strict"})  # or a misspelt field is dropped
        return json.loads(await self.run(["create", "--raw", url, "--filename=-"], manifest))

    async def delete_pod(self, name: str, uid: str) -> bool:
        """Returns whether it was still there. Another pod that has its name now is left alone."""
        options = {"gracePeriodSeconds": 1, "preconditions": {"uid": uid}}
        words = ["delete", "--raw", self._url(f"pods/{name}", {}), "--filename=-"]
        if os.path.isfile(os.environ.get("KUBERC") or os.path.expanduser("~/.kube/kuberc")):
            words.append("--interactive=false")  # Its defaults often ask before a deletion.
        try:
            await self.run(words, options)
        except KubectlError as error:
            if error.reason in ("NotFound", "Conflict"):
                return False
            raise
        return True

    async def watch(self, path: str, **query: str) -> AsyncGenerator[Any, None]:
        """The events, until the stream ends for any reason."""
        link = await self.start(["get", "--raw", self._url(path, {**query, "watch": "true"})])
        try:
            rest = b""
            while data := await link.reader.read(65536):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    yield json.loads(line)
        finally:
            await link.close()

    async def run(self, words: Sequence[str], body: Any = None) -> bytes:
        async with self._slots:
            link = await self.start(words)
            try:
                return await asyncio.wait_for(_output(link, body), _CALL_SECONDS)
            except asyncio.TimeoutError:
                raise KubectlError(f"no answer came within {_CALL_SECONDS:.0f} s") from None
            finally:
                await link.close()

    async def start(self, words: Sequence[str]) -> SubprocessLink:
        # Inside a pod, most other flags would make kubectl drop the pod's own credentials.
        context = self.context
        flags = [f"--namespace={context.namespace}"]
        if context.name:
            flags.append(f"--context={context.name}")
        program = context.kubectl if os.path.exists(context.kubectl) else "kubectl"
        env = {**os.environ, "KUBECONFIG": context.kubeconfig}
        return await SubprocessLink.start([program, words[0], *flags, *words[1:]], env)

    def _url(self, path: str, query: dict[str, str]) -> str:
        url = f"/api/v1/namespaces/{self.context.namespace}/{path}"
        return f"{url}?{urlencode(query)}" if query else url


async def _output(link: SubprocessLink, body: Any) -> bytes:
    if body is not None:
        link.write(json.dumps(body).encode())
    link.end_input()
    output = await link.reader.read()
    status, stderr = await link.wait()
    if status:
        raise KubectlError(stderr)
    return output
