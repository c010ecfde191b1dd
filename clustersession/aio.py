"""The same sessions and jobs, awaited: `async with await aio.start(nodes=2) as s: ...`"""

from clustersession.api.session import AsyncSession as Session
from clustersession.api.starting import attach, sessions, start
from clustersession.client.job import AsyncJob as Job

__all__ = ["Job", "Session", "attach", "sessions", "start"]
