"""Beyond loopback, a socket is encrypted with CURVE, and each end admits only the other's key."""

import functools
import hmac
import ipaddress
import json
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from onward_protocol.errors import OnwardError

KEY_VARIABLE = "ONWARD_WORKER_KEY"
"""A secret that a lone worker shares with its clients. Both key pairs derive from it."""
_LINKS_VARIABLE = "ONWARD_LINK_KEYS"
_ADVICE = "make one with `openssl rand -hex 32`, and give it to both the worker and its clients"
_FEWEST_DISTINCT_DIGITS = 8
_starting_zap_handler = threading.Lock()


@dataclass(frozen=True)
class CurveKeys:
    """What one end of a link holds, in Z85."""

    secret: str = field(repr=False)
    peer: str
    """The other end's public key."""


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def public_key(secret: str) -> str:
    return zmq.curve_public(secret.encode()).decode()


def environment(secret: str, peers: dict[str, str]) -> dict[str, str]:
    """Gives a child the keys of these addresses. Other users could read its command line."""
    return {_LINKS_VARIABLE: json.dumps({at: (secret, peer) for at, peer in peers.items()})}


def find_keys(address: str, *, listens: bool, shared: str | None = None) -> CurveKeys | None:
    """None only for an address that no other host can reach."""
    if address.startswith("ipc://"):
        return None
    if link := json.loads(os.environ.get(_LINKS_VARIABLE, "{}")).get(address):
        return CurveKeys(*link)
    if shared := shared or os.environ.get(KEY_VARIABLE):
        return _derive(shared.strip().lower(), listens)
    if _is_loopback(address):
        return None
    raise OnwardError(f"{address} is beyond loopback, and needs a key in {KEY_VARIABLE}: {_ADVICE}")


def secure(socket: zmq.Socket[bytes], keys: CurveKeys | None, *, listens: bool) -> None:
    """Call before the socket binds or connects."""
    if keys is None:
        return
    socket.curve_secretkey = keys.secret.encode()
    socket.curve_publickey = public_key(keys.secret).encode()
    if listens:
        with _starting_zap_handler:  # The cache alone would let two threads in.
            _start_zap_handler(socket.context)
        socket.curve_server, socket.zap_domain = True, keys.peer.encode()
    else:
        socket.curve_serverkey = keys.peer.encode()


def _derive(shared: str, listens: bool) -> CurveKeys:
    if not re.fullmatch("[0-9a-f]{64,}", shared) or len(set(shared)) < _FEWEST_DISTINCT_DIGITS:
        raise OnwardError(f"{KEY_VARIABLE} must be 64 random hexadecimal digits: {_ADVICE}")
    ends = (b"worker", b"client") if listens else (b"client", b"worker")
    own, other = (z85.encode(hmac.digest(shared.encode(), end, "sha256")).decode() for end in ends)
    return CurveKeys(own, public_key(other))


def _is_loopback(address: str) -> bool:
    host = address.removeprefix("tcp://").rpartition(":")[0]
    with suppress(ValueError):
        return host == "localhost" or ipaddress.IPv4Address(host).is_loopback
    return False


@functools.cache
def _start_zap_handler(context: zmq.Context[zmq.Socket[bytes]]) -> None:
    """CURVE alone admits any client that knows the listener's public key.

    ZeroMQ asks this thread about each one. A socket's ZAP domain is the one key that it admits.
    """
    handler = context.socket(zmq.REP)
    handler.bind("inproc://zeromq.zap.01")

    def answer() -> None:
        while True:
            version, request, domain, _, _, mechanism, *credentials = handler.recv_multipart()
            known = mechanism == b"CURVE" and z85.encode(credentials[0]) == domain
            handler.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    threading.Thread(target=answer, name="zap-handler", daemon=True).start()
