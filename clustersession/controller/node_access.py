"""What a person does on a node directly: `doctor`, `shell`, and tunnels to a service."""

import asyncio
import time
from dataclasses import replace

from clustersession.controller.folders import Folders
from clustersession.controller.transfers import ready_nodes
from clustersession.diagnosis.doctor import with_problems
from clustersession.model.checkup import NodeEnvironment, NodeReport
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames
from clustersession.protocol.operations import Examine, Shell, Tunnel
from clustersession.protocol.requests import OpenShell, OpenTunnel
from clustersession.providers import Link
from clustersession.scheduler import attempts, network
from clustersession.scheduler.state import Node, State
from clustersession.transport.dialer import Dialer

_EXAMINE_SECONDS = 30.0


async def examine(state: State, folders: Folders) -> tuple[NodeReport, ...]:
    ring = network.ring_of(state)
    reports = (_report(state.nodes[name], peers, folders) for name, peers in ring.items())
    coming = (node for node in state.nodes.values() if node.name not in ring and node.staying)
    return with_problems([*await asyncio.gather(*reports), *map(_not_up, coming)])


async def open_shell(state: State, folders: Folders, dialer: Dialer, request: OpenShell) -> Link:
    [node] = ready_nodes(state, request.node)
    assert node.allocation is not None
    home, job = attempts.facts_of(node).folder, state.job_on(node.name)
    folder = job.spec.program.folder if job else request.folder
    if (path := folders.known_path(node.name, folder)) is None:
        async with folders.connect(node.name) as host:
            path = (await folders.locate(node.name, host, folder)).path
    link = await dialer.serve(node.name, node.allocation)
    link.write(frames.pack(Shell(home, path, request.argv, request.terminal, request.size)))
    return link


async def open_tunnel(state: State, dialer: Dialer, request: OpenTunnel) -> Link:
    service = state.services.get(request.runtime)
    if not (endpoint := service and service.endpoint(state, request.port)):
        raise ClusterError(f"The {request.port} port of {request.runtime} is not open just now.")
    name, address, port = endpoint
    allocation = state.nodes[name].allocation
    assert allocation is not None
    link = await dialer.serve(name, allocation)
    link.write(frames.pack(Tunnel(address, port)))
    return link


def _not_up(node: Node) -> NodeReport:
    host = node.allocation.host if node.allocation else "no host yet"
    return NodeReport(
        node.name, host, 0, 0, "", "", (), failure=node.detail or f"it is {node.phase}"
    )


async def _report(node: Node, peers: list[Node], folders: Folders) -> NodeReport:
    facts = attempts.facts_of(node)
    report = NodeReport(
        node.name,
        node.allocation.host if node.allocation else facts.host,
        facts.cpus,
        facts.gpus,
        node.interface.name if node.interface else "",
        node.address,
        tuple(peer.name for peer in peers if not node.silent and network.is_cut(node, peer)),
    )
    if node.silent:
        return replace(report, failure="it does not answer")
    try:
        seen = await asyncio.wait_for(_environment(node, folders), _EXAMINE_SECONDS)
    except (ClusterError, asyncio.TimeoutError) as error:
        return replace(report, failure=str(error) or "it does not answer")
    return replace(report, environment=seen)


async def _environment(node: Node, folders: Folders) -> NodeEnvironment:
    facts = attempts.facts_of(node)
    async with folders.connect(node.name) as host:
        seen: NodeEnvironment = await host.call(Examine(facts.folder, facts.pid))
        return replace(seen, clock=seen.clock - time.time())
