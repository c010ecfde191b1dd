"""A real Jupyter kernel, and what a notebook would hold after each cell."""

import re
import sys
from dataclasses import dataclass, field
from queue import Empty

from jupyter_client import KernelManager

from tests.integration.helpers import PATIENCE


@dataclass
class Outcome:
    id: str
    outputs: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    status: str = ""

    @property
    def text(self):
        """All that the person sees."""
        parts = [
            o.get("text") or "\n".join(o.get("traceback") or [o["data"]["text/plain"]]) + "\n"
            for o in self.outputs
        ]
        return re.sub(r"\x1b\[[0-9;]*m", "", "".join(parts))

    def shown(self, kind):
        return [o["data"][kind] for o in self.outputs if kind in o.get("data", {})]


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder)
        self._connect()

    def restart(self):
        self.client.stop_channels()
        self.manager.restart_kernel()
        self._connect()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def run(self, code, status="ok", answers=()):
        outcome = self.finish(self.begin(code, bool(answers)), answers)
        assert outcome.status == status, outcome.text
        return outcome

    def begin(self, code, asks=False):
        return Outcome(self.client.execute(code, allow_stdin=asks, stop_on_error=False))

    def read_until(self, outcome, text):
        while text not in outcome.text:
            assert self._take(outcome, PATIENCE), outcome.text

    def finish(self, outcome, answers=()):
        for answer in answers:
            outcome.prompts.append(self.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"])
            self.client.input(answer)
        while self._take(outcome, PATIENCE):
            pass
        while not outcome.status:  # a kernel that starts slowly answers its greeting twice
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            if reply["parent_header"]["msg_id"] == outcome.id:
                outcome.status = reply["content"]["status"]
        return outcome

    def complete(self, code):
        reply = self.client.complete(code, reply=True, timeout=PATIENCE)["content"]
        return [code[: reply["cursor_start"]] + match for match in reply["matches"]]

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.run("%load_ext clustersession")

    def _take(self, outcome, seconds):
        try:
            message = self.client.get_iopub_msg(timeout=seconds)
        except Empty:
            raise AssertionError(f"the cell hangs after: {outcome.text}") from None
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") != outcome.id:
            return True
        if kind == "update_display_data":
            for output in outcome.outputs:
                if output.get("transient") == content["transient"]:
                    output.update(content)
        elif kind == "clear_output":
            outcome.outputs.clear()
        elif kind in ("stream", "display_data", "execute_result", "error"):
            outcome.outputs.append(content)
        return content.get("execution_state") != "idle"
