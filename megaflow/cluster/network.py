"""Which of a machine's addresses and interfaces a node uses."""

import ipaddress
import socket

import psutil

from megaflow.errors import UserError

LOOPBACK = "127.0.0.1"


def address_on(interface: str) -> str:
    """Return an interface's address. If it has both kinds, that is the IPv4 one."""
    known = _addresses()
    if not known.get(interface):
        present = ", ".join(f"{name} ({addresses[0]})" for name, addresses in known.items() if addresses)
        raise UserError(f"no interface {interface} has an address here; these have: {present}")
    return known[interface][0]


def address_towards(host: str) -> str:
    """Return the address by which this machine would reach a host. No packet goes to it."""
    failure = None
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError as error:
        targets = []
        failure = error
    for family, kind, _, _, target in targets:
        try:
            with socket.socket(family, kind) as route:
                route.connect(target)
                return str(route.getsockname()[0])
        except OSError as error:
            failure = error
    raise UserError(f"there is no route to {host} ({failure}); name the interface in MEGAFLOW_INTERFACE")


def interface_with(host: str) -> str | None:
    """Return the interface that has an address. `host` may also be a name, as Ray's nodes may have."""
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        return None
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    return next((name for name, addresses in _addresses().items() if address in addresses), None)


def _addresses() -> dict[str, list[str]]:
    """Return the addresses by interface, without the link-local IPv6 ones, which mean nothing to another node."""
    return {
        name: [
            entry.address
            for entry in sorted(entries, key=lambda entry: entry.family)
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
