"""What comes before the routes. Plain ASGI, since Starlette's middleware hides disconnects."""

import hashlib
import logging
import re
import secrets
import time
import uuid
from collections.abc import Container
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onward.engine.metrics import Metrics
from onward.http.response import RequestContext, error_response

_SAFE_TO_LOG = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_LOG_LINE = (
    "request id=%s path=%s outcome=%s"
    " prompt_tokens=%d cached_tokens=%d completion_tokens=%d seconds=%.3f"
)
MAX_TENANT_CHARACTERS = 256
_KEY_HEADERS = ("api-key", "x-api-key")
"""Where the clients of Azure and of Anthropic put a key."""

_log = logging.getLogger("onward")


class LoggingMiddleware:
    """Gives each request an id, counts its status, and logs one line. No line holds a prompt."""

    def __init__(self, app: ASGIApp, metrics: Metrics, probe_paths: Container[str]) -> None:
        self._app, self._metrics, self._probe_paths = app, metrics, probe_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _SAFE_TO_LOG.fullmatch(given) else uuid.uuid4().hex
        is_probe = scope["path"] in self._probe_paths
        context, started = RequestContext(send), time.monotonic()
        scope["state"] = {**scope.get("state", {}), "context": context}

        async def label_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if not is_probe:
                    self._metrics.record_response(context.status)
            await send(message)

        try:
            await self._app(scope, receive, label_and_send)
        finally:
            if not is_probe:
                path = scope["path"] if _SAFE_TO_LOG.fullmatch(scope["path"]) else "-"
                usage, seconds = context.usage, time.monotonic() - started
                counts = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
                _log.info(_LOG_LINE, request_id, path, context.status, *counts, seconds)


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = ()
    tenant_header: str | None = None


class AuthMiddleware:
    """Checks the API key, and sets `request.state.tenant`."""

    def __init__(self, app: ASGIApp, access: Access, probe_paths: Container[str]) -> None:
        self._app, self._tenant_header = app, access.tenant_header
        self._probe_paths = probe_paths
        self._digests = [_digest(key.encode()) for key in access.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in self._probe_paths:
            try:
                scope.setdefault("state", {})["tenant"] = self._tenant(Headers(scope=scope))
            except HTTPException as refusal:
                app = error_response(refusal)
        await app(scope, receive, send)

    def _tenant(self, headers: Headers) -> str:
        # We serve no pages, so any page is foreign, even one whose host name now points here.
        if "origin" in headers:
            raise HTTPException(403, "requests from web pages (with an Origin header) are refused")
        key = self._key_number(headers)
        # Joined, so that a value which a client slips in beside a gateway's is never its alone.
        division = "\n".join(headers.getlist(self._tenant_header)) if self._tenant_header else ""
        if len(division) > MAX_TENANT_CHARACTERS:
            limit = f"{MAX_TENANT_CHARACTERS} characters"
            raise HTTPException(400, f"the {self._tenant_header} header is longer than {limit}")
        return f"{key}:{division}"

    def _key_number(self, headers: Headers) -> int:
        if not self._digests:
            return 0
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer] if scheme.lower() == "bearer" else []
        for key in keys + [headers[name] for name in _KEY_HEADERS if name in headers]:
            given = _digest(key.strip().encode("latin-1"))
            matches = [secrets.compare_digest(given, digest) for digest in self._digests]
            if any(matches):
                return matches.index(True)
        message = "a valid API key is needed, as the header Authorization: Bearer KEY"
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    """Digests are equally long, so comparing them does not even show a key's length."""
    return hashlib.sha256(key).digest()
