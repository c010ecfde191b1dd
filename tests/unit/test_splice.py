import asyncio
import contextlib
import socket

from clustersession.transport.serving import Caller, splice


def test_input_that_comes_after_the_far_sides_end_does_not_cost_the_output():
    async def serve(connection):
        source, sink = await asyncio.open_unix_connection(sock=connection)
        far_side = asyncio.StreamReader()
        far_side.feed_data(b"last words")
        far_side.feed_eof()
        with contextlib.closing(sink):
            await splice(Caller(source, sink), far_side, lambda _: None)

    def read_and_type(connection):
        with connection, connection.makefile("rb") as output:
            said = output.read()
            connection.sendall(b"too late")  # a failure would make asyncio drop what it has read
            return said

    async def both():
        ours, theirs = socket.socketpair()
        return await asyncio.gather(serve(theirs), asyncio.to_thread(read_and_type, ours))

    assert asyncio.run(both()) == [None, b"last words"]
