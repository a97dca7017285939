"""Runs the HTTP server over a replica, until a signal comes or one of its processes ends."""

import asyncio
import gc
import socket
import sys
from contextlib import suppress
from types import FrameType

import uvicorn

from onward.api.app import create_app
from onward.engine import Engine
from onward.errors import UnavailableError
from onward.replica import ProcessEnded, Replica
from onward.served_model import ServedModel
from onward.text.chat_template import ChatTemplateError
from onward.text.tokenizer import Tokenizer
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles

_VERDICT_SECONDS = 15
_GRACE_SECONDS = 3


async def serve(
    listener: socket.socket,
    replica: Replica,
    worker: WorkerConfig,
    name: str,
    chat_template: str | None,
) -> None:
    """Returns after a signal. Raises ProcessEnded if the replica fails."""
    engine = Engine(replica)
    try:
        tokenizer = Tokenizer(ModelFiles(worker.model, worker.revision), chat_template)
    except ChatTemplateError:
        raise
    except OnwardError as error:
        # The worker may be about to explain the same fault, and one line is enough.
        with suppress(TimeoutError):
            await asyncio.wait_for(engine.started.wait(), _VERDICT_SECONDS)
        raise engine.failure or error from None
    server = _HttpServer(ServedModel(name, engine, tokenizer))
    gc.freeze()  # Or else each full collection would walk every imported module.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        await engine.started.wait()
        if not engine.failure:
            _announce(name, listener, engine.limits().max_model_len)
        await engine.stopped.wait()
        server.should_exit = True
    if isinstance(engine.failure, ProcessEnded):
        raise engine.failure


class _HttpServer(uvicorn.Server):
    def __init__(self, model: ServedModel) -> None:
        config = uvicorn.Config(
            create_app(model),
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # Clients' pools must give up on a connection before we do.
        )
        super().__init__(config)
        self._engine, self._loop = model.engine, asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        cause = UnavailableError("the server is shutting down")
        self._loop.call_soon_threadsafe(self._engine.stop, cause)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own deadline would cancel the handlers, and log a traceback for each.
        self._loop.call_later(_GRACE_SECONDS, self._drop_stalled_clients)
        await super().shutdown(sockets)

    def _drop_stalled_clients(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _announce(name: str, listener: socket.socket, context: int) -> None:
    host, port, *_ = listener.getsockname()
    url = (
        f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
    )
    print(f"onward: serving {name} at {url}/v1 with a context of {context} tokens", file=sys.stderr)
