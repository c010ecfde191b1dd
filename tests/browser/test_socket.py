"""Who may use the server extension."""

import contextlib
import json

import pytest
import websocket

from tests.browser.lab import TOKEN, Server
from tests.integration.helpers import PATIENCE, write

SUBSCRIPTION = {
    "@": "Subscription",
    "listing": True,
    "session": None,
    "job": None,
    "curves": None,
    "logs": None,
}
READERS = """
from jupyter_server.auth import Authorizer
class Readers(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return action == "read"
c.ServerApp.authorizer_class = Readers
"""


def connect(server, query="", **options):
    url = f"{server.url.replace('http', 'ws')}clustersession/socket{query}"
    return contextlib.closing(websocket.create_connection(url, timeout=PATIENCE, **options))


def refusal(server, query="", **options):
    with pytest.raises(websocket.WebSocketBadStatusException) as refused:
        connect(server, query, **options)
    return refused.value.status_code


def test_it_needs_a_login_and_its_own_origin(server):
    assert refusal(server) == refusal(server, "?token=wrong") == 403
    with connect(server, f"?token={TOKEN}") as line:
        cookie = line.getheaders()["set-cookie"].partition(";")[0]
        line.send(json.dumps(SUBSCRIPTION))
        assert {json.loads(line.recv())["@"] for _ in range(3)} == {"ServerTime", "Listing"}
        line.send('{"@": "Action"}')
        while line.recv():
            pass
        assert not line.connected
    with connect(server, cookie=cookie) as line:
        assert line.connected
    assert refusal(server, cookie=cookie, origin="http://elsewhere.invalid") == 403


def test_it_needs_the_right_to_execute(tmp_path):
    server = Server(tmp_path, f"--config={write('readers.py', READERS)}")
    try:
        assert refusal(server, f"?token={TOKEN}") == 403
    finally:
        server.stop()
