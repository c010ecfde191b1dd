"""The same sessions and jobs, awaited: `async with await aio.start(nodes=2) as s: ...`"""

from clustersession.client.job import Job
from clustersession.client.session import Session
from clustersession.client.starting import attach, sessions, start

__all__ = ["Job", "Session", "attach", "sessions", "start"]
