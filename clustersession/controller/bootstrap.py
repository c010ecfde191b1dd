"""The far end of a link. This file is sent to the node's host and run there, on its own.

It installs the bundle if it is not cached, ends the node's earlier agents, starts the new one,
and then relays between its standard streams and the agent's socket.
"""

import json
import os
import socket
import stat
import sys
from typing import Any

AGENT_GONE = 75  # our exit status when the agent has ended, as opposed to the link


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    base = private_base()
    bundle = os.path.join(base, "bundle-" + request["bundle"])
    cached = os.path.exists(os.path.join(bundle, "clustersession", "__init__.py"))
    answer(request["marker"], "cached" if cached else "send")
    if not cached:
        install(bundle, sys.stdin.buffer.read(request["bundle_size"]))
    name = f"{request['node']}-{request['boot']}"
    for other in os.listdir(base):
        if other.startswith(request["node"] + "-") and other != name:
            end(bundle, os.path.join(base, other))
    if request["boot"] is not None:
        folder = os.path.join(base, name)
        if request["config"] is not None and not os.path.exists(folder):
            start(bundle, folder, request["config"])
        relay(folder, request["marker"])


def answer(marker: str, word: str) -> None:
    os.write(1, f"{marker} {word}\n".encode())


def private_base() -> str:
    base = os.path.join(
        os.environ.get("CLUSTERSESSION_TMP", "/tmp"), f"clustersession-{os.getuid()}"
    )
    os.makedirs(base, mode=0o700, exist_ok=True)
    found = os.lstat(base)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        sys.exit(f"{base} is not a folder of this user's alone, so it is not safe to use")
    return base


def install(bundle: str, archive: bytes) -> None:
    import io
    import shutil
    import tempfile
    import zipfile

    draft = tempfile.mkdtemp(prefix="unpacking-", dir=os.path.dirname(bundle))
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        if not os.path.exists(os.path.join(bundle, "clustersession", "__init__.py")):
            shutil.rmtree(bundle, ignore_errors=True)  # what a cleaner of old files has left
            os.rename(draft, bundle)
    except OSError:
        if not os.path.isdir(bundle):  # otherwise another node on this host was quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def end(bundle: str, folder: str) -> None:
    if bundle not in sys.path:
        sys.path.insert(0, bundle)
    from clustersession.host.roster import end_node

    end_node(folder)


def start(bundle: str, folder: str, config: dict[str, Any]) -> None:
    import subprocess

    os.mkdir(folder, 0o700)
    with open(os.path.join(folder, "config.json"), "w") as file:
        json.dump(config, file)
    env = {**os.environ, **config["env"]}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [bundle, env.get("PYTHONPATH")]))
    lean = ["-S"] if sys.platform == "linux" else []  # elsewhere it needs the installed psutil
    # The socket listens before the agent exists, so that nobody has to poll for it.
    with socket.socket(socket.AF_UNIX) as listener, open(f"{folder}/agent.log", "wb") as log:
        listener.bind(os.path.join(folder, "link.sock"))
        listener.listen()
        subprocess.Popen(
            [sys.executable, *lean, "-m", "clustersession.agent", folder],
            stdin=listener.fileno(),
            stdout=log,
            stderr=log,
            cwd=folder,
            env=env,
            start_new_session=True,
        )


def relay(folder: str, marker: str) -> None:
    import contextlib
    import threading

    agent = socket.socket(socket.AF_UNIX)
    try:
        log = os.open(os.path.join(folder, "agent.log"), os.O_RDONLY)
        agent.connect(os.path.join(folder, "link.sock"))
    except (FileNotFoundError, ConnectionRefusedError):
        sys.exit(AGENT_GONE)
    answer(marker, "linked")

    def to_agent() -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            while data := os.read(0, 65536):
                agent.sendall(data)
            os._exit(0)

    threading.Thread(target=to_agent, daemon=True).start()
    with contextlib.suppress(ConnectionResetError):
        while data := agent.recv(65536):
            while data:
                data = data[os.write(1, data) :]
    os.write(2, os.pread(log, 2000, max(0, os.fstat(log).st_size - 2000)))
    os._exit(AGENT_GONE)


if __name__ == "__main__":
    main()
