"""Ports and interfaces."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil

Address = tuple[str, int]

_GREETING_SECONDS = 1.5
_PROBES_AT_ONCE = 64


def reserve_port(host: str) -> socket.socket:
    """While it is open, nobody is given its port by chance, but a listener that names it may."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def tcp_address(holder: socket.socket) -> str:
    return "tcp://{}:{}".format(*holder.getsockname())


def interface_of(host: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if host in (a.address for a in addresses))


def silent(services: list[Address]) -> list[Address]:
    """Those of Ray's services that do not greet a new connection, as gRPC servers do at once."""
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        greetings = pool.map(_greets, services)
    return [service for service, greets in zip(services, greetings, strict=True) if not greets]


def _greets(service: Address) -> bool:
    try:
        with socket.create_connection(service, _GREETING_SECONDS) as connection:
            return bool(connection.recv(1))
    except OSError:
        return False
