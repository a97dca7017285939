"""`onward serve`."""

import signal
from contextlib import suppress
from typing import Annotated

import uvloop
from typer import Option

from onward.http.listener import listen
from onward.options import ModelOptions
from onward.replicas.supervisor import Supervisor
from onward_protocol.errors import OnwardError
from onward_protocol.runtime import logs

_KEY_VARIABLES = ["ONWARD_API_KEY", "VLLM_API_KEY"]
"""A deployment that moves from vLLM must not lose its key unnoticed."""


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
        from onward.http import serving
        from onward.http.auth import Access

        starting = start_model(supervisor, options, max_queued_requests)
        uvloop.run(serving.serve(listener, starting, Access(keys, tenant_header), drain_seconds))
