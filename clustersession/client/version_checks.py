"""What to do about a live session that another host runs, or another version."""

from clustersession import __version__
from clustersession.history.sessions import Owner, SessionRecord
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames


def check_protocol(record: SessionRecord, owner: Owner | None) -> None:
    """Its agents speak the protocol that it was started with, whoever controls them."""
    if record.protocol == frames.VERSION:
        return
    advice = f"To steer or stop it, use clustersession {record.version} in another environment."
    if owner and not record.spec.login and (owner.is_alive or not owner.is_here):
        advice += f" `kill {owner.pid}` on {owner.host} stops it too, and releases its nodes."
    raise ClusterError(
        f"Session {record.spec.name!r} was started by clustersession {record.version}, whose "
        f"protocol this {__version__} does not speak. Its training goes on. {advice}"
    )


def run_elsewhere(name: str, owner: Owner) -> ClusterError:
    return ClusterError(
        f"Session {name!r} is run from {owner.host}. Use it there, or move it to this host with "
        f"attach({name!r}, takeover=True) or `clustersession takeover {name}`."
    )


def misunderstood(name: str, owner: Owner, complaint: str) -> str:
    if owner.version == __version__:
        return complaint
    return (
        f"The controller of session {name!r} is clustersession {owner.version}, and this is "
        f"{__version__}; they do not agree on this call. Use the newer for both: after `kill -KILL "
        f"{owner.pid}`, the next call starts a controller of its own version, and training goes on."
    )
