import asyncio
import socket

from clustersession.agent.network import Prober
from clustersession.model.orders import Peer


def reach(port):
    async def probe():
        told = asyncio.Event()
        prober = Prober(told.set)
        prober.obey((Peer("node", ("127.0.0.1",), port, suspect=True),))
        await told.wait()
        return prober.reach["node"]["127.0.0.1"]

    return asyncio.run(probe())


def test_an_agent_that_is_slow_to_answer_is_not_out_of_reach_and_a_closed_port_is():
    with socket.create_server(("127.0.0.1", 0)) as starved:
        port = starved.getsockname()[1]
        assert reach(port)
    assert not reach(port)
