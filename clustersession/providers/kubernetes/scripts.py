"""What runs in a pod besides the agent. It needs only `sh` and `sleep` of the image."""

ABANDONED_SECONDS = 300  # with neither an agent nor a link
ABANDONED_VARIABLE = "CLUSTERSESSION_POD_TIMEOUT"
ABANDONED_MARK = "Its session has abandoned it."
_LINKED_SECONDS = 6 * 3600  # without an agent, while a link runs `setup` or fetches results
_LINGER_SECONDS = 5  # in a drain, between the agent's end and the link that fetches its results

# PID 1. Its `wait` reaps orphans. SIGTERM reaches no other process, so during a drain the ranks go
# on until they have handed over. A process that `kubectl exec` has started shows a parent of 0.
MAIN_PROCESS = f"""\
look() {{
    linked=
    for process in /proc/[0-9]*; do
        line=; stat=
        [ "$process" != "/proc/$$" ] || continue
        read -r line <"$process/cmdline"
        case $line in *-mclustersession.agent/*) found=agent; return ;; esac
        read -r stat <"$process/stat"
        case ${{stat##*) }} in [!Z]" 0 "*) [ "$process" = /proc/1 ] || linked=link ;; esac
    done 2>/dev/null
    found=$linked
}}
patience=${{{ABANDONED_VARIABLE}:-{ABANDONED_SECONDS}}} ending= alone=0 agentless=0
trap 'look; [ -n "$found" ] || exit 0; ending=yes patience={_LINGER_SECONDS}' TERM
while [ $alone -lt "$patience" ] && [ $agentless -lt {_LINKED_SECONDS} ]; do
    sleep 1 &
    wait $!
    [ $? != 127 ] || exit 127
    look
    alone=$((alone + 1)) agentless=$((agentless + 1))
    [ -z "$found" ] || alone=0
    [ "$found" != agent ] || agentless=0
done
[ -n "$ending" ] || echo "{ABANDONED_MARK}" >/dev/termination-log
"""

# torch needs a user name and a home, which a user with no entry in /etc/passwd lacks.
LINK_SHELL = """\
[ -n "${USER:-}" ] || USER=$(id -un 2>/dev/null) || USER=user
if [ "${HOME:-/}" = / ] || [ ! -w "$HOME" ]; then HOME=/tmp/home; mkdir -p $HOME 2>/dev/null; fi
export USER HOME CLUSTERSESSION_IMAGE_PATH="$PATH"
exec sh
"""

# `setup` runs in a login shell, and Debian's /etc/profile drops what the image has put on PATH.
RESTORE_PATH = 'export PATH="$CLUSTERSESSION_IMAGE_PATH:$PATH"'
