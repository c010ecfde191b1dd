import pytest

import clustersession as cs
from tests.browser.lab import Lab, Server, chromium
from tests.integration.conftest import _in_a_fresh_folder, home  # noqa: F401


@pytest.fixture(scope="module")
def browser(home):  # noqa: F811
    with chromium() as launched:
        yield launched


@pytest.fixture
def server(tmp_path):
    started = Server(tmp_path)
    yield started
    started.stop()
    for session in cs.sessions():
        session.stop(timeout=120)
    started.check_log()


@pytest.fixture
def lab(browser, server):
    opened = Lab(browser, server)
    yield opened
    opened.close()
