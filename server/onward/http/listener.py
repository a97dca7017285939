"""The server's TCP socket."""

import ipaddress
import resource
import socket

from onward_protocol.errors import OnwardError

_STALLED_CLIENT_MILLISECONDS = 300_000
"""The kernel drops a client that has taken none of its reply for this long."""
_MOST_UNSENT_BYTES = 256 << 10
"""In the kernel, which would take 4 MiB for each client that does not read."""


def listen(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    host = host.removeprefix("[").removesuffix("]")  # As a URL spells an IPv6 address.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or "0.0.0.0", port, family)[0][4]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise OnwardError(
                f"other machines could reach --host {host}: give an --api-key, or pass --no-auth"
            )
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise OnwardError(f"cannot listen on {host} port {port}: {reason}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MILLISECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
    # The usual limit of 1,024 files would be reached before the queue is full.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return listener
