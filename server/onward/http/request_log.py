"""Gives each request an id, counts its status, and logs one line. No line holds a prompt."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onward.engine.metrics import Metrics
from onward.http.record import Record
from onward.http.routes import PUBLIC_PATHS

_SAFE_TO_LOG = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_LINE = (
    "request id=%s path=%s outcome=%s"
    " prompt_tokens=%d cached_tokens=%d completion_tokens=%d seconds=%.3f"
)

_log = logging.getLogger("onward")


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _SAFE_TO_LOG.fullmatch(given) else uuid.uuid4().hex
        is_probe = scope["path"] in PUBLIC_PATHS
        record, started = Record(send), time.monotonic()
        scope["state"] = {**scope.get("state", {}), "record": record}

        async def label_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if not is_probe:
                    self._metrics.record_response(record.status)
            await send(message)

        try:
            await self._app(scope, receive, label_and_send)
        finally:
            if not is_probe:
                path = scope["path"] if _SAFE_TO_LOG.fullmatch(scope["path"]) else "-"
                usage, seconds = record.usage, time.monotonic() - started
                counts = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
                _log.info(_LINE, request_id, path, record.status, *counts, seconds)
