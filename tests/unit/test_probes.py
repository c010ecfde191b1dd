import asyncio
import socket

import pytest

from clustersession.agent import network
from clustersession.agent.network import Greeter, Prober
from clustersession.model.orders import Peer


def reach(port, urgent):
    async def probe():
        told = asyncio.Event()
        prober = Prober(told.set)
        prober.obey((Peer("node", ("127.0.0.1",), port, suspect=True, urgent=urgent),))
        await told.wait()
        return prober.reach["node"]["127.0.0.1"], prober.frozen

    return asyncio.run(probe())


@pytest.mark.parametrize("urgent", [False, True])
def test_an_agent_that_is_slow_to_answer_is_not_out_of_reach_and_a_closed_port_is(urgent):
    with socket.create_server(("127.0.0.1", 0)) as starved:
        port = starved.getsockname()[1]
        assert reach(port, urgent) == (True, ("node",))
    assert reach(port, urgent) == (False, ())


def test_an_agent_whose_loop_is_held_up_is_not_frozen_until_it_has_hung(monkeypatch):
    async def greeter():
        return Greeter("127.0.0.1", "node")

    port = asyncio.run(greeter()).port  # its loop never runs again
    assert reach(port, urgent=False) == (True, ())
    monkeypatch.setattr(network, "_SLOW_SECONDS", 0)
    assert reach(port, urgent=False) == (False, ())


def test_a_probe_that_is_called_off_just_as_its_answer_comes_does_end():
    """One that went on would keep an abandoned agent from exiting."""

    async def is_ended_after(turns):
        port = Greeter("127.0.0.1", "node").port
        prober, others = Prober(lambda: None), asyncio.all_tasks()
        prober.obey((Peer("node", ("127.0.0.1",), port),))
        [watch] = asyncio.all_tasks() - others
        for _ in range(turns):
            await asyncio.sleep(0)
        prober.obey(())
        for _ in range(20):
            await asyncio.sleep(0)
        return watch.done()

    async def in_every_turn():
        return [turns for turns in range(15) if not await is_ended_after(turns)]

    assert asyncio.run(in_every_turn()) == []
