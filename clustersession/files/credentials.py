"""Recognises credentials, which are copied to another host only when they are named."""

import os
import re
from collections.abc import Mapping

from clustersession.files.hosts import first_few
from clustersession.model.debug import log_and_ignore
from clustersession.protocol.operations import Entry

_PATHS = re.compile(
    r"""(^|/)(
        \.ssh | \.aws | \.gnupg | \.kube | \.azure | \.oci | \.password-store
        | \.config/(gcloud|gh|rclone) | \.docker/config\.json | \.kaggle | kaggle\.json
        | \.?(cache/)?huggingface/(token|stored_tokens) | \.cargo/credentials(\.toml)?
        | \.config/clustersession | \.local/state/clustersession/sessions
        | [._]netrc | \.git-credentials | \.pgpass | \.pypirc | \.npmrc | \.s3cfg | \.boto
        | \.vault-token | \.databrickscfg | \.Xauthority | \.(bash|zsh|python)_history
        | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | [^/]*\.(p12|pfx|ppk|keytab|kdbx)
    )($|/)""",
    re.VERBOSE,
)
# A key file, or a cloud's JSON that holds one. Source code that mentions a key does not match.
_PRIVATE_KEY = re.compile(rb'(^|"private_key":\s*")-----BEGIN [A-Z ]*PRIVATE KEY', re.MULTILINE)
_KEY_BYTES = range(100, 16 << 10)
_ENV_FILE = re.compile(r"(^|/)(\.env(rc|\.[^/]+)?|[^/]+\.env)$")


def is_credential_path(path: str) -> bool:
    return _PATHS.search(path) is not None


def among(root: str, entries: Mapping[str, Entry]) -> list[str]:
    """It opens the small files, so ask only about those that are to be sent."""
    return [
        path
        for path, entry in entries.items()
        if is_credential_path(path) or _holds_credentials(f"{root}/{path}", entry)
    ]


def _holds_credentials(file: str, entry: Entry) -> bool:
    """For a file whose name gives nothing away: a private key, or a link to a credential."""
    if entry.kind != "file" or is_env_file(file):
        return False
    if os.path.islink(file) and is_credential_path(os.path.realpath(file)):
        return True
    if entry.size in _KEY_BYTES and not file.endswith((".py", ".ipynb")):
        with log_and_ignore(OSError), open(file, "rb") as opened:
            content = opened.read(_KEY_BYTES.stop)
            return b"PRIVATE KEY" in content and _PRIVATE_KEY.search(content) is not None
    return False


def notice(folder: str, paths: list[str]) -> str:
    return (
        f"Credentials in {folder} are not copied to the nodes: {first_few(paths)}. "
        "Name one in `upload` if a script needs it."
    )


def is_env_file(path: str) -> bool:
    """Scripts load these, so they travel. Only their owner can read them on a node."""
    return _ENV_FILE.search(path) is not None


def as_sent(path: str, entry: Entry) -> Entry:
    if entry.kind == "file" and (is_env_file(path) or is_credential_path(path)):
        return entry._replace(mode=entry.mode & 0o700)
    return entry
