"""Why a live session cannot be used from here: another host runs it, or another release."""

from clustersession import __version__
from clustersession.history.sessions import Owner, SessionFolder, SessionRecord
from clustersession.history.takeover import has_left
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames


def check_protocol(record: SessionRecord) -> None:
    """A session's agents keep the protocol that it was started with, whoever controls them."""
    if record.protocol != frames.VERSION:
        raise ClusterError(
            f"Session {record.spec.name!r} was started by clustersession {record.version}, whose "
            f"protocol this {__version__} does not speak. Its training goes on. Install "
            f"{record.version} in a second environment, and use that for this session until it "
            "has ended; its history then opens here. CHANGELOG.md has the commands."
        )


def check_host(folder: SessionFolder, record: SessionRecord, owner: Owner | None) -> None:
    """Any host may follow a controller that has left, unless the nodes are on that one's host."""
    if owner and not owner.is_here and not (record.spec.remote and has_left(folder, owner)):
        name = record.spec.name
        raise ClusterError(
            f"Session {name!r} is run from {owner.host}. Use it there, or move it to this host "
            f"with attach({name!r}, takeover=True) or `clustersession takeover {name}`."
        )
