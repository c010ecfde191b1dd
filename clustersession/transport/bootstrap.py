"""The far end of a link. This file is sent to the node's host and run there, on its own.

It installs the bundle if it is not cached, and then does one task:

    link   end the node's earlier agents, start this one if need be, and relay to its socket
    hold   start it likewise, and stay for as long as it does
    end    end every process of the node
    serve  run a module of the bundle on the standard streams
"""

import errno
import json
import os
import signal
import socket
import stat
import sys
import time
from typing import Any, NoReturn

AGENT_GONE = "The agent has ended."  # on stderr, since a link's exit status cannot be trusted
ARCHIVE = "archive.zip"  # in an installed bundle, for its processes to mend it from
_MANIFEST = "manifest"
_RESTORE_SECONDS = 10.0  # for an agent to make its socket again
_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME")
# Lightning and others would take these for the rank's own, and trust them over RANK.
_TASK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
    *("SLURM_GTIDS", "SLURM_TASK", "SLURM_STEP", "SLURM_NNODES", "SLURM_CPU_BIND", "PMI"),
)


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    if (system := os.uname().sysname) != "Linux":
        sys.exit(f"it runs {system}, and clustersession needs Linux")
    if needs_a_disk(request):  # for the ranks' own temporary files, and torch's caches
        os.environ.setdefault("TMPDIR", "/var/tmp")
    base, marker = private_base(request["tmp"]), request["marker"]
    bundle = os.path.join(base, "bundle-" + request["bundle"])
    arrival = {
        "cached": is_whole(bundle),
        "host": socket.gethostname(),
        "base": base,
        "copies": private_base("/var/tmp") if needs_a_disk(request) else base,
        "interpreter": sys.executable,
        "env": {name: os.environ[name] for name in _FOR_PYTHON if name in os.environ},
    }
    answer(marker, json.dumps(arrival))
    if not arrival["cached"]:
        install(bundle, sys.stdin.buffer.read(request["size"]))
    if "config" in request:
        variable, name = request["checkpoints"]
        copies = request["config"]["copies"] = f"{arrival['copies']}/work-{request['node']}"
        request["config"]["env"][variable] = f"{copies}/{name}"
    sys.path.insert(0, bundle)
    if "CLUSTERSESSION_SIGTERM_IS_NOTICE" in os.environ and "node" in request:
        signal.signal(signal.SIGTERM, lambda *_: end_with_agent(request["node"]))
    if request["task"] == "serve":
        server = __import__(request["module"], fromlist=["serve"])
        answer(marker, "serving")
        server.serve()
    elif request["task"] == "end":
        end(base, request["node"], spare=None, keep_files=request["keep_files"])
        answer(marker, "ended")
    else:
        link_or_hold(base, bundle, request)


def link_or_hold(base: str, bundle: str, request: dict[str, Any]) -> None:
    name = f"{request['node']}-{request['boot']}"
    folder, keeper = os.path.join(base, name), None
    if "config" in request and not os.path.exists(folder):
        for stray in request["strays"]:
            end(base, stray, spare=None, keep_files=True)  # they may be results
        if request["boot"] > 1:
            end(base, request["node"], spare=name, keep_files=True)
        keeper = start(bundle, folder, request["config"], request["key"])
    if request["task"] == "link":
        if keeper and request["is_wrapped"]:
            outlast_relay(keeper)
        relay(folder, request["marker"])
    answer(request["marker"], "holding")
    if keeper:
        keeper.wait()


def outlast_relay(keeper: Any) -> None:
    """Returns in a child. `docker run` ends its container with this process, so this one stays for
    as long as the node does, whatever becomes of the link.
    """
    if child := os.fork():
        _, status = os.waitpid(child, 0)
        os.closerange(0, 3)
        keeper.wait()
        os._exit(min(status, 1))


def end_with_agent(node: str) -> None:
    """A link lasts through a preemption's grace time, but must not hold up the job's end."""
    import threading

    from clustersession.host.pid_file import marked_processes

    def wait_and_exit() -> None:
        while any(os.path.basename(folder).startswith(f"{node}-") for folder in marked_processes()):
            time.sleep(0.5)
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def answer(marker: str, word: str) -> None:
    os.write(1, f"{marker} {word}\n".encode())


def needs_a_disk(request: dict[str, Any]) -> bool:
    """Some cloud images keep /tmp in memory."""
    if not request.get("on_disk") or request["tmp"] or os.environ.get("CLUSTERSESSION_TMP"):
        return False
    with open("/proc/mounts") as mounts:
        return any(line.split()[1:3] == ["/tmp", "tmpfs"] for line in mounts)


def private_base(chosen: str | None) -> str:
    """The same folder as `host/folders.py` chooses, which cannot be imported before it is here."""
    above = os.path.abspath(chosen or os.environ.get("CLUSTERSESSION_TMP") or "/tmp")
    usual = os.path.join(above, f"clustersession-{os.getuid()}")
    umask = os.umask(0o077)
    try:
        base = usual if is_private(usual) else spare_base(usual)
        os.chmod(base, 0o700)
    except OSError as error:
        sys.exit(
            f"it cannot make a private folder in {above} ({error.strerror}). "
            "Name another with env={'CLUSTERSESSION_TMP': FOLDER}"
        )
    finally:
        os.umask(umask)  # the ranks' files follow the user's own
    return base


def spare_base(usual: str) -> str:
    import glob
    import itertools

    if earlier := min(filter(is_private, glob.glob(f"{glob.escape(usual)}-*")), default=None):
        return earlier
    for number in itertools.count():
        base = f"{usual}-{number}" if number else usual
        try:
            os.makedirs(base, 0o700)
        except FileExistsError:
            if not is_private(base):
                continue
        if not is_private(base):
            os.rmdir(base)
            raise PermissionError(0, "its file system does not keep owners and modes")
        break
    return base


def is_private(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022


def is_whole(bundle: str) -> bool:
    try:
        with open(os.path.join(bundle, _MANIFEST)) as manifest:
            names = set(manifest.read().splitlines())
        # Listing each folder is several times faster than asking for each file.
        folders = {name[: name.rfind("/") + 1] for name in names}
        return names <= {f + name for f in folders for name in os.listdir(f"{bundle}/{f}")}
    except OSError:
        return False


def install(bundle: str, archive: bytes) -> None:
    """A bundle that is there in part may be in use, so it only gets the files that it lacks."""
    import io
    import shutil
    import tempfile
    import zipfile

    draft = tempfile.mkdtemp(prefix="unpacking-", dir=os.path.dirname(bundle))
    try:
        opened = zipfile.ZipFile(io.BytesIO(archive))
        opened.extractall(draft)
        names = [*opened.namelist(), ARCHIVE, _MANIFEST]
        for name, content in ((ARCHIVE, archive), (_MANIFEST, "\n".join(names).encode())):
            with open(os.path.join(draft, name), "wb") as file:
                file.write(content)
        try:
            os.rename(draft, bundle)
        except OSError:
            for name in names:
                if not os.path.exists(target := os.path.join(bundle, name)):
                    os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
                    os.rename(os.path.join(draft, name), target)
    except OSError:
        if not is_whole(bundle):  # otherwise another node on this host was quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def end(base: str, node: str, spare: str | None, keep_files: bool) -> None:
    from clustersession.host import pid_file

    def is_its_own(folder: str) -> bool:
        name = os.path.basename(folder)
        return name.startswith(node + "-") and name != spare

    listed = [os.path.join(base, name) for name in os.listdir(base) if is_its_own(name)]
    # The search of all processes is slow, and needed only if a cleaner may have taken the folder.
    for folder in listed or filter(is_its_own, pid_file.marked_processes()):
        pid_file.end_node(folder)
    if not keep_files:
        import shutil

        shutil.rmtree(os.path.join(base, "work-" + node), ignore_errors=True)


def start(bundle: str, folder: str, config: dict[str, Any], key: str) -> Any:
    import subprocess

    from clustersession.host.pid_file import NODE_VARIABLE

    os.mkdir(folder, 0o700)
    with open(os.path.join(folder, "config.json"), "w") as file:
        json.dump(config, file)
    with open(os.path.join(folder, "key"), "w") as file:
        file.write(key)
    env = {k: v for k, v in os.environ.items() if not k.startswith(_TASK_VARIABLES)}
    env.update(config["env"])
    path, own = env.get("PATH", os.defpath), os.path.dirname(sys.executable)
    if own not in path.split(os.pathsep):  # so that `python` in a shell or an argv is the ranks'
        env["PATH"] = own + os.pathsep + path
    with open(os.path.join(folder, "environment.json"), "w") as file:
        json.dump(env, file)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [bundle, env.get("PYTHONPATH")]))
    env[NODE_VARIABLE] = folder
    # The socket listens before the agent exists, so that nobody has to poll for it.
    with socket.socket(socket.AF_UNIX) as listener, open(f"{folder}/agent.log", "wb") as log:
        listener.bind(os.path.join(folder, "link.sock"))
        listener.listen()
        return subprocess.Popen(
            [sys.executable, "-S", "-m", "clustersession.agent", folder],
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

    log = None
    with contextlib.suppress(FileNotFoundError):
        log = os.open(os.path.join(folder, "agent.log"), os.O_RDONLY)
    agent = connect(folder, log)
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
    exit_with_agent_log(log)


def connect(folder: str, log: int | None) -> socket.socket:
    """A missing socket does not show that the agent has ended, since a cleaner may have been by."""
    give_up = time.monotonic() + _RESTORE_SECONDS
    while True:
        agent = socket.socket(socket.AF_UNIX)
        try:
            agent.connect(os.path.join(folder, "link.sock"))
            return agent
        except ConnectionRefusedError:
            exit_with_agent_log(log)
        except FileNotFoundError:
            from clustersession.host.pid_file import marked_processes

            agent.close()
            if time.monotonic() > give_up or folder not in marked_processes():
                exit_with_agent_log(log)
            time.sleep(0.1)


def exit_with_agent_log(log: int | None) -> NoReturn:
    tail = b"" if log is None else os.pread(log, 2000, max(0, os.fstat(log).st_size - 2000))
    os.write(2, b"%b %b\n" % (AGENT_GONE.encode(), tail.strip().rpartition(b"\n")[2]))
    os._exit(1)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        sys.exit(
            f"its temporary folder is full ({error.strerror}). "
            "Name another with env={'CLUSTERSESSION_TMP': FOLDER}"
        )
