"""The kinds of failure, and the words in which native code reports each. The first match counts."""

import re
from dataclasses import dataclass
from enum import IntEnum


class Weight(IntEnum):
    """How much a rank's end says about the job's, the most first."""

    FACT = 0  # the provider's or the kernel's
    CAUSE = 1
    BARE = 2  # it ended, and does not say why
    DOUBTFUL = 3  # its own error if no other rank has it, and otherwise an echo
    NETWORK = 4  # a cause only if no peer has a better one
    TIMEOUT = 5
    ECHO = 6


@dataclass(frozen=True)
class Rule:
    kind: str
    signs: str
    what: str = ""  # happened to the rank
    advice: str = ""
    weight: Weight = Weight.CAUSE
    is_about_peers: bool = False  # so it is not about a download, say, in the same words

    def sign_in(self, text: str) -> str | None:
        """The line that shows it."""
        found = re.search(rf"^.*?(?:{self.signs}).*", text, re.IGNORECASE | re.MULTILINE)
        return found[0].strip() if found else None


HOST_OOM = Rule(
    "host_oom",
    r"\boom[_-]kill(er|ed)?\b|node running low on memory|Exceeded (job|step) memory limit"
    r"|Slurm job \S+ ran out of memory|Out of memory: Kill|OOMKilled",
    "was killed for using too much memory",
    "Ask for nodes with more memory, or use a lower `ranks_per_node` or fewer loader workers.",
    Weight.FACT,
)
SHM_FULL = Rule(
    "shm_full",
    r"insufficient shared memory|out of shared memory"
    r"|(shared memory|shm|</torch_).*No space left|No space left.*(/dev/shm|shared memory)"
    r"|(creat|allocat|attach)\w* (to )?shared memory",
    "ran out of shared memory",
    "Use fewer loader workers, or a larger /dev/shm. `clustersession doctor` shows its size.",
)
BUS_ERROR = Rule(
    "bus_error",
    r"(signal:|Unexpected|\d) +Bus error|^Bus error",
    "had a bus error",
    "Was a mapped file cut short, or did its storage fail? `upload` puts data on the nodes.",
)
SEGFAULT = Rule(
    "segfault",
    r"Segmentation fault|SIGSEGV|Illegal instruction|Floating point exception",
    "crashed in native code",
    "Suspect the library that it was calling. `clustersession doctor` compares versions.",
)
KILLED = Rule(
    "killed",
    r"killed by signal: (Killed|Terminated)",
    "had a loader worker killed by a signal",
    "Nothing shows who sent it. The kernel's log may: run `dmesg` in `clustersession shell`.",
)
TIMEOUT = Rule(
    "collective_timeout",
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ ?ms for"
    r"|Timed out after \d+ \w+ waiting for clients|client socket has timed out|wait timeout after"
    r"|Timed out initializing process group|failed to pass monitoredBarrier"
    r"|Observed flight recorder dump signal|Received a dump signal",
    advice="See where it stalls with `clustersession stacks`, or give the group a longer timeout.",
    weight=Weight.TIMEOUT,
    is_about_peers=True,
)
NO_MEMORY = Rule(
    "host_oom",
    r"^(\S+\._?(Array)?)?MemoryError\b|can't allocate memory|Cannot allocate memory"
    r"|std::bad_alloc",
    "ran out of memory",
    HOST_OOM.advice,
)
DISK_FULL = Rule(
    "disk_full",
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
    r"|unexpected pos \d+ vs|database or disk is full",
    "could not write, for a full disk or quota",
    "Keep fewer checkpoints, or choose another `workdir=`. `clustersession prune` frees our share.",
)
OPEN_FILES = Rule(
    "open_files",
    r"Too many open files|received 0 items of ancdata",
    "has too many open files",
    "Raise `ulimit -n` in setup=, or keep fewer tensors that loader workers have sent.",
)
PORT_IN_USE = Rule(
    "port_in_use",
    r"EADDRINUSE|address already in use",
    "found its port taken",
    "Use the MASTER_PORT that it is given, or port 0, in place of a fixed one.",
)
MISMATCH = Rule(
    "collective_mismatch",
    r"Detected mismatch between collectives|message truncated|MPI_ERR_TRUNCATE"
    r"|op\.preamble\.length <= op\.nbytes|DDP expects same model|Received data size doesn't"
    r"|appears not to match (sizes|strides) of the same param",
    "and a peer disagree on a collective, or on its shapes",
    "Every rank needs the same model, and the same collectives in the same order.",
)
IMPORT_ERROR = Rule(
    "import_error",
    r"^(ModuleNotFoundError|ImportError)\b|error while loading shared lib|: No module named",
    advice="Install it there, or choose another environment with `python=` or `setup=`.",
)
ECHO = Rule(
    "unknown",
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|Broken pipe"
    r"|Socket Timeout|Socket (unexpectedly )?closed|Failed to recv, got 0 bytes"
    r"|NCCL communicator was aborted|remote process exited|retrieving ncclUniqueId"
    r"|peer process has unexpectedly disconnected|The actor died unexpectedly|RendezvousClosed"
    r"|Application timeout caused pair closure|UnavailableError|Connection refused"
    r"|RendezvousConnectionError|Horovod has been shut down|ncclRemoteError|SignalException",
    weight=Weight.ECHO,
    is_about_peers=True,
)
LOST_CONNECTION = Rule(
    "exception",
    r"Connection (closed|reset) by peer|Broken pipe|NCCL error",
    weight=Weight.DOUBTFUL,
)

RULES = (
    Rule(
        "time_limit",
        r"DUE TO TIME LIMIT|reached its time limit|passed its deadline",
        "reached its allocation's time limit",
        "Ask for more time, or for renew=True.",
        Weight.FACT,
    ),
    Rule(
        "preempted",
        r"DUE TO (PREEMPTION|JOB REQUEUE)|job \S+ was (preempted|requeued)",
        "was preempted",
        "Keep checkpoints, or ask for nodes that cannot be taken back.",
        Weight.FACT,
    ),
    Rule(
        "node_lost",
        r"DUE TO NODE FAIL|srun: error: Node failure",
        "lost its node",
        "If that host fails again, tell its administrator.",
        Weight.FACT,
    ),
    HOST_OOM,
    # A size that a failed collective has left undefined.
    Rule("unknown", r"allocate more than 1EB", weight=Weight.ECHO),
    Rule(
        "exception",
        r"device-side assert",
        "failed an assertion on the GPU",
        "Look for an index or a label out of range; CUDA_LAUNCH_BLOCKING=1 shows the line.",
    ),
    Rule(
        "gpu_fault",
        r"uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost|GPU requires reset"
        r"|\bXid (\(\S+\): |error )?(?!(13|31|43|45)\b)\d+",  # those four follow a bug
        "has a faulty GPU",
        "Use another host, and send `clustersession report` to its administrator.",
    ),
    Rule(
        "gpu_oom",
        r"(CUDA|HIP)( error:| failure)?( \d+)? '?out of memory|cudaErrorMemoryAllocation"
        r"|CUDA_ERROR_OUT_OF_MEMORY|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|OOM when allocating.*GPU"
        r"|RESOURCE_EXHAUSTED: Out of memory",
        "ran out of GPU memory",
        "Use a smaller batch or microbatches, and see that nothing else holds that GPU.",
    ),
    BUS_ERROR,
    SHM_FULL,
    NO_MEMORY,
    DISK_FULL,
    OPEN_FILES,
    PORT_IN_USE,
    Rule(
        "unused_parameters",
        r"Expected to have finished reduction in the prior iteration",
        "has parameters that took no part in the loss",
        "Use or freeze them, or give DDP find_unused_parameters=True.",
    ),
    MISMATCH,
    Rule(
        "duplicate_gpu",
        r"Duplicate GPU detected|invalid device ordinal",
        "chose a GPU that is another rank's, or is not there",
        "Choose the device by LOCAL_RANK, and run no more ranks than a node has GPUs.",
    ),
    Rule(
        "version_mismatch",
        r"Version mismatch: The cluster|driver version is insufficient|Driver/library version"
        r"|driver on your system is too old|(NCCL|CUDA|cuDNN) version (mismatch|incompatib)",
        "has versions that do not go together",
        "Use the same environment on all nodes; `clustersession doctor` compares them.",
    ),
    Rule(
        "exception",
        r"When connecting to an existing cluster, .* must not be provided",
        advice="Leave the sizes out of ray.init(): the session's nodes set them.",
    ),
    IMPORT_ERROR,
    Rule("segfault", "worker .*by signal: Segm", "had a loader worker crash", SEGFAULT.advice),
    SEGFAULT,
    KILLED,
    Rule(
        "network",
        r"No route to host|Network is unreachable|connectFullMesh failed|network address"
        r"|Unable to find (address|interface) for|no socket interface found"
        r"|Connect to \S+ failed",
        "could not reach its peers",
        "Check the firewall, or choose an interface with network=; `clustersession doctor` helps.",
        Weight.NETWORK,
        is_about_peers=True,
    ),
    TIMEOUT,
    ECHO,
    LOST_CONNECTION,
)

# Exceptions that only say that something went wrong below them. The lines before say what.
VAGUE = re.compile(
    r"NCCL error|DistBackendError|exited unexpectedly|DataLoader worker"
    r"|CUDA error: (unspecified|unknown)|cuDNN error",
    re.IGNORECASE,
)
# A line that begins, after any time and level, with a count of steps.
PROGRESS = re.compile(r"^(?=\S)[\W\d]*(INFO\W*)?(step|epoch|iter\w*)\W+\d", re.IGNORECASE)
# What a rank says and lives on.
SURVIVED = re.compile(
    r"\w*[Ww]arning:|(?i:, trying|retrying|skipping|continuing|falling back)"
    r"|^\W*(\[W|W\d{4} |WARN|INFO|DEBUG)|\b(WARNING|INFO)\b|NET/Plugin"
    r"|Failed to open libibverbs|leaked (semaphore|shared_memory)|^\s*warnings\.warn\("
)


Match = tuple[Rule, str]  # and the line that shows it


def rule_for(text: str, is_of_peers: bool = True) -> Match | None:
    """`is_of_peers` is False for an exception that is known not to come from a collective."""
    fitting = (rule for rule in RULES if is_of_peers or not rule.is_about_peers)
    return next(((rule, sign) for rule in fitting if (sign := rule.sign_in(text))), None)
