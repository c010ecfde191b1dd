"""A notebook as a front end: the session that it uses, and how it shows a job's output."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from clustersession.api import blocking, starting
from clustersession.api.session import AsyncSession
from clustersession.client.job import AsyncJob
from clustersession.client.logs import Line
from clustersession.client.transcript import Transcript
from clustersession.frontends.cli.follow import Printer
from clustersession.frontends.cli.frontend import Frontend, frontend
from clustersession.model.errors import BadInput

if TYPE_CHECKING:  # The command line imports this module too, and IPython is slow to import.
    from IPython.core.interactiveshell import InteractiveShell


class Notebook(Frontend):
    command, has_terminal = "%cluster", False

    def __init__(self, shell: "InteractiveShell") -> None:
        self.shell = shell
        self.result: object = None  # what the running magic will return
        self._session: AsyncSession | None = None

    @property
    def can_prompt(self) -> bool:
        return True

    def printer(self, as_json: bool) -> Printer:
        return Printer(as_json) if as_json else _NotebookPrinter()

    def set_result(self, result: object) -> None:
        if isinstance(result, AsyncSession):
            self._session, self.result = result, blocking.Session(result)
        elif isinstance(result, list):
            self.result = [blocking.Job(job) for job in result]
        else:
            self.result = blocking.Job(result) if isinstance(result, AsyncJob) else result

    def own_name(self) -> str | None:
        """The session that the notebook last started or attached to. Once that has ended, a
        command finds it read-only, and never falls over to another session.
        """
        if self._session is None:
            return None
        own = self._session._connection
        if own.folder.has_ended and not own.is_newest_of_its_name:
            raise BadInput(self._ended())
        return own.name

    async def session(self, name: str | None) -> AsyncSession:
        """For cells, which need a live one."""
        if self._session and name is None:
            if self._session._connection.folder.has_ended:
                raise BadInput(self._ended())
            return self._session
        if name is None and not starting.live_names():
            raise BadInput("There is no live session; start one, as in `%cluster up --nodes 2`.")
        session = await starting.attach(name)
        self._session = self._session or (None if name else session)
        return session

    def _ended(self) -> str:
        assert self._session is not None
        return (
            f"This notebook's session {self._session.name!r} has ended. `%cluster up` starts a "
            "new one, and `%cluster attach NAME` chooses another."
        )


def current_notebook() -> Notebook:
    """For a verb that is offered only in notebooks."""
    notebook = frontend.get()
    assert isinstance(notebook, Notebook)
    return notebook


class _NotebookPrinter(Printer):
    def __init__(self) -> None:
        super().__init__(as_json=False)
        self._transcript = Transcript()

    def lines(self, lines: Iterable[Line]) -> None:
        self._transcript.add(lines)

    def notice(self, message: str) -> None:
        self._transcript.notice(message)

    def draw(self, unfinished: list[Line], ranks: int = 0) -> None:
        self._transcript.ranks = ranks
        self._transcript.update(unfinished)

    def close(self) -> None:
        self._transcript.close()
