"""This host's IPv4 interfaces, the best for ranks' traffic first."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

from clustersession.model.debug import log_and_ignore
from clustersession.model.status import Interface

_LOOPBACK = Interface("lo", "127.0.0.1")
_HOST_ONLY = ("docker", "virbr", "br-", "veth", "cni", "lxcbr", "lxdbr", "podman", "usb", "idrac")
_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_UP_AND_RUNNING = 0x41


def interface_variables(name: str) -> dict[str, str]:
    """The variables that make ranks use this interface.

    Without the "=", NCCL takes the name as a prefix, so that eth1 would also match eth10.
    """
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}" if name else ""}


def candidates(address: str, network: str | None) -> tuple[Interface, ...]:
    """`address` is the provider's choice, and `network` the user's: a name or a subnet."""
    if address == _LOOPBACK.address:
        return (_LOOPBACK,)
    found = [each for _, name in socket.if_nameindex() if (each := _interface(name))]
    if wanted := address or network or os.environ.get("GLOO_SOCKET_IFNAME"):
        chosen = [each for each in found if any(_matches(each, w) for w in wanted.split(","))]
        if not chosen:
            has = ", ".join(f"{each.name} ({each.address})" for each in found)
            sys.exit(f"it has no network {wanted!r}, only {has}")
        return tuple(chosen)
    outward = [each for each in found if not each.address.startswith("127.")]
    return tuple(sorted(outward, key=_preference, reverse=True)) or (_LOOPBACK,)


def _interface(name: str) -> Interface | None:
    request = struct.pack("256s", name.encode())
    with socket.socket(type=socket.SOCK_DGRAM) as handle, log_and_ignore(OSError):
        [flags] = struct.unpack_from("H", fcntl.ioctl(handle, _SIOCGIFFLAGS, request), 16)
        address = socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, request)[20:24])
        return Interface(name, address) if flags & _UP_AND_RUNNING == _UP_AND_RUNNING else None
    return None


def _matches(interface: Interface, wanted: str) -> bool:
    try:
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        return interface.name == wanted


def _preference(interface: Interface) -> tuple[bool, int]:
    try:
        speed = int(Path("/sys/class/net", interface.name, "speed").read_text())
    except (OSError, ValueError):
        speed = 0
    host_only = interface.name.startswith(_HOST_ONLY) or interface.address.startswith("169.254.")
    return not host_only, speed
