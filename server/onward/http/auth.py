"""Who may use the API, and as which tenant."""

import hashlib
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from onward.http.responses import error_response
from onward.http.routes import PUBLIC_PATHS

MAX_TENANT_CHARACTERS = 256
_KEY_HEADERS = ("api-key", "x-api-key")
"""Where the clients of Azure and of Anthropic put a key."""


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = ()
    tenant_header: str | None = None


class AuthMiddleware:
    """Sets `request.state.tenant`. Plain ASGI, since Starlette's middleware hides disconnects."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._tenant_header = app, access.tenant_header
        self._digests = [_digest(key.encode()) for key in access.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in PUBLIC_PATHS:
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
