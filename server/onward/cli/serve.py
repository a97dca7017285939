"""`onward serve`."""

import ipaddress
import resource
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import Annotated

import uvloop
from typer import Option

from onward.options import ModelOptions
from onward.replicas.supervisor import Supervisor
from onward_protocol.errors import OnwardError
from onward_protocol.runtime import logs

_KEY_VARIABLES = ["ONWARD_API_KEY", "VLLM_API_KEY"]
"""A deployment that moves from vLLM must not lose its key unnoticed."""
_STALLED_CLIENT_MILLISECONDS = 300_000
"""The kernel drops a client that has taken none of its reply for this long."""
_MAX_UNSENT_BYTES = 256 << 10
"""In the kernel, which would take 4 MiB for each client that does not read."""


def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(help="A key that clients must send. Repeat for more.", envvar=_KEY_VARIABLES),
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Listen beyond loopback even without a key.")
    ] = False,
    tenant_header: Annotated[
        str | None, Option(help="A gateway's header that divides each key into tenants.")
    ] = None,
    max_queued_requests: Annotated[
        int, Option(help="Sequences that may wait; more get a 429.", min=0, metavar="N")
    ] = 1024,
    drain_seconds: Annotated[
        float, Option(help="How long open requests may go on after a signal.", min=0)
    ] = 30,
    *,
    options: ModelOptions,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    keys = tuple(key.strip() for key in api_key or ())
    if not all(keys):
        raise OnwardError("an --api-key is empty")
    if keys and no_auth:
        raise OnwardError("--no-auth contradicts --api-key, ONWARD_API_KEY or VLLM_API_KEY")
    logs.protect(logs.STDOUT, logs.STDERR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        listen(host, port, may_be_public=bool(keys) or no_auth) as listener,
        Supervisor(options.replica_config()) as supervisor,
    ):
        # These take a second, in which the worker is already loading.
        from onward.generation.startup import start_model
        from onward.http import server
        from onward.http.app import create_app
        from onward.http.middleware import Access

        starting = start_model(supervisor, options, max_queued_requests)
        app_for = partial(create_app, access=Access(keys, tenant_header))
        uvloop.run(server.serve(listener, starting, app_for, drain_seconds))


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
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    # The usual limit of 1,024 files would be reached before the queue is full.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    return listener
