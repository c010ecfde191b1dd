"""What we know about Open MPI: how to tell it from others, and its settings."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping

from clustersession.agent.worker import CannotStart
from clustersession.host.processes import proc_file
from clustersession.model.specs import Program

# What a daemon tells a rank.
HANDED_OVER = ("OMPI_", "OPAL_", "ORTE_", "PMIX_", "PRTE_", "HFI_", "IPATH_", "PSM2_", "FI_")
# A rank exits with these, and often without a word, when it loses a peer (5) or its daemon.
VICTIMS_STATUSES = (14, 195)
_LIBRARY = re.compile(rb" (/\S*/libmpi(?:ch)?\.so[.\d]*)$", re.MULTILINE)
_SUPPORTED = "Only Open MPI 4 and 5 are supported"
_OTHERS = {"Intel": "Intel MPI", "MVAPICH": "MVAPICH", "HYDRA": "MPICH", "Spectrum": "Spectrum MPI"}


def find_mpirun(program: Program, env: Mapping[str, str]) -> str:
    """A Python's mpi4py uses the MPI of its own environment, if that has one."""
    path = env.get("PATH", os.defpath)
    if program.kind != "argv" and "PATH" not in program.env:
        python = shutil.which(program.python or sys.executable, path=path)
        if python and os.path.isdir(os.path.join(os.path.dirname(python), "../conda-meta")):
            path = os.pathsep.join([os.path.dirname(python), path])
    if found := shutil.which("mpirun", path=path):
        return os.path.abspath(found)
    raise CannotStart(
        "there is no mpirun on its PATH. Install Open MPI 4 or 5, or load it with `setup=`"
    )


def version_in(answer: str, mpirun: str) -> str:
    """The version in what `mpirun --version` printed. Raises for any other MPI."""
    found = re.search(r"\((?:Open MPI|OpenRTE)\) ((\d+)\.\S+)", answer)
    if found and found[2] in ("4", "5"):
        return found[1]
    other = next((name for mark, name in _OTHERS.items() if mark in answer), None)
    if found or other:
        name = f"Open MPI {found[1]}" if found else other
        raise CannotStart(f"{mpirun} belongs to {name}. {_SUPPORTED}")
    words = " ".join(answer.split())[:200]
    raise CannotStart(f"`{mpirun} --version` says {words!r}. {_SUPPORTED}")


def library_of(pids: Iterable[int]) -> str | None:
    """The path of the MPI library that these processes have loaded, if any."""
    found = (_LIBRARY.search(proc_file(pid, "maps")) for pid in pids)
    return next((os.fsdecode(each[1]) for each in found if each), None)


def complaint_about(library: str) -> str | None:
    """Under our mpirun, each rank of another MPI would run alone, as rank 0 of 1."""
    if re.match(r"libmpich|libmpi\.so\.12\b", os.path.basename(library)):
        return f"it uses {library}, of MPICH or a relative such as Intel MPI. {_SUPPORTED}"
    return None


def mpirun_options(version: str, rsh: str) -> list[str]:
    if version.startswith("4"):
        option, settings = (
            "--mca",
            {
                "plm": "rsh",
                "plm_rsh_agent": rsh,
                "plm_rsh_no_tree_spawn": "1",
                "plm_rsh_pass_environ_mca_params": "0",  # each node has settings of its own
                "plm_rsh_disable_qrsh": "1",
                "ras": "^slurm,tm,lsf,gridengine",  # we have chosen the nodes
                "if_base_do_not_resolve": "1",  # a node's name is no host's
            },
        )
    else:
        option, settings = (
            "--prtemca",
            {
                "plm": "ssh",
                "plm_ssh_agent": rsh,
                "plm_ssh_no_tree_spawn": "1",
                "plm_ssh_pass_environ_mca_params": "0",
                "plm_ssh_disable_qrsh": "1",
                "ras": "^slurm,pbs,lsf,gridengine",
                "prte_do_not_resolve": "1",
            },
        )
    words = [word for setting in settings.items() for word in (option, *setting)]
    return [
        *words,
        *("--allow-run-as-root", "--leave-session-attached", "--wdir", "/"),
        *("--map-by", "slot", "--bind-to", "none"),
    ]


def helper_settings(version: str, folder: str, interface: str) -> dict[str, str]:
    if version.startswith("4"):
        return {"OMPI_MCA_orte_tmpdir_base": folder, "OMPI_MCA_oob_tcp_if_include": interface}
    return {"PRTE_MCA_prte_tmpdir_base": folder, "PRTE_MCA_prte_if_include": interface}


def rank_settings(version: str, daemons_folder: str, interface: str) -> dict[str, str]:
    """Shared memory is named after the host, which nodes can share. In the daemon's folder it is
    the node's own, and goes with the daemon however the ranks end.
    """
    users = ("btl_vader" if version.startswith("4") else "btl_sm", "osc_sm", "osc_rdma")
    return {
        "OMPI_MCA_btl_tcp_if_include": interface,
        **{f"OMPI_MCA_{user}_backing_directory": daemons_folder for user in users},
    }


def unless_chosen(settings: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """The user's own settings stand. Open MPI refuses an include list beside an exclude list."""
    return {
        name: env.get(name, value)
        for name, value in settings.items()
        if not name.endswith("_include") or name.replace("_include", "_exclude") not in env
    }
