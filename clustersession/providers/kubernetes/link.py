"""A link that is a `kubectl exec`."""

import re
from collections.abc import Awaitable, Callable

from clustersession.model.errors import Hopeless
from clustersession.providers.kubernetes.kubectl import KubectlError, without_noise
from clustersession.providers.subprocess_link import SubprocessLink

_POD_MAY_BE_OVER = re.compile(
    r"exit code 137|container not found|\(NotFound\)|completed pod|failed to exec|OCI runtime"
)
_NO_PYTHON = re.compile(r"it (has no \S+)\. Pass python=|(\S+ is Python [\d.]+), and a node needs")


class PodLink:
    """Says why it has ended in terms of the pod, which kubectl does not."""

    def __init__(
        self, process: SubprocessLink, image: str, await_ending: Callable[[], Awaitable[str | None]]
    ) -> None:
        self.reader, self.write, self.close = process.reader, process.write, process.close
        self._process, self._image, self._await_ending = process, image, await_ending

    async def wait(self) -> tuple[int, str]:
        status, stderr = await self._process.wait()
        if found := _NO_PYTHON.search(stderr):  # The next pod would have the same image.
            lack = f"{found[1]} that its user may run" if found[1] else f"is too old ({found[2]})"
            raise Hopeless(
                f"the image {self._image} {lack}. Choose one with Python 3.10 or newer, or pass "
                "python= or setup="
            )
        if _POD_MAY_BE_OVER.search(stderr) and (ending := await self._await_ending()):
            return status, ending
        if (error := KubectlError(stderr)).reason:
            return status, str(error)
        # kubectl exits with 0, and says nothing, when the kubelet ends.
        silent = f"its link exited with {status}" if status else "the stream to its pod was cut"
        return status, without_noise(stderr) or silent
