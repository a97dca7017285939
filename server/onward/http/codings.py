"""What a request's headers say of its body: media type, compression and charset."""

import asyncio
import re
from collections.abc import AsyncIterator
from io import BytesIO

from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from urllib3 import HTTPResponse
from urllib3.exceptions import DecodeError

from onward.endpoints.schema import JSON
from onward.errors import RequestError

_CODINGS = ("gzip", "deflate", "br", "zstd")
_NO_CODINGS = ("", "identity", "chunked", "none", "utf-8", "utf8")
"""Programs often mistake the header for the place of the charset."""
_MOST_CODINGS = 2
_PIECE_BYTES = 64 << 10
_UNLABELLED = ("", "text/plain", "application/x-www-form-urlencoded", "application/octet-stream")
"""What clients call a body unless they are told otherwise."""
_JSON_TYPE = re.compile(r"application/([^/]+\+)?json")
_CHARSET = re.compile(
    r"utf-?(8|16|32)(-?[bl]e)?|(us-)?ascii|iso-8859-\d\d?|latin-?1|windows-125\d"
    r"|gbk|gb2312|gb18030|big5|shift_jis|euc-(jp|kr)"
)
"""Python's other codecs include some that are no charsets, and some that take quadratic time."""


def check_media_type(headers: Headers, wanted: str) -> None:
    given = headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = _JSON_TYPE.fullmatch(given) or (given in _UNLABELLED and not _is_browser(headers))
    if not (is_json if wanted == JSON else given == wanted):
        raise RequestError(f"the Content-Type header must be {wanted}")


def _is_browser(headers: Headers) -> bool:
    """A page may post unlabelled bodies to any site, and a proxy may have removed its Origin."""
    agent = headers.get("user-agent", "")
    return "sec-fetch-site" in headers or "referer" in headers or agent.startswith("Mozilla/")


def codings_of(headers: Headers) -> list[str]:
    """In the order in which they were applied."""
    listed = ",".join(headers.getlist("content-encoding") + headers.getlist("transfer-encoding"))
    names = [name.strip().removeprefix("x-") for name in listed.lower().split(",")]
    codings = [name for name in names if name not in _NO_CODINGS]
    if len(codings) > _MOST_CODINGS or not set(codings) <= set(_CODINGS):
        known = ", ".join(_CODINGS)
        message = f"the Content-Encoding {', '.join(codings):.100} is not supported: use {known}"
        raise HTTPException(415, message, {"accept-encoding": known})
    return codings


async def decompress(content: bytes, coding: str) -> AsyncIterator[bytes]:
    """Piece by piece, so that the reader can stop a body that expands without end."""
    reader = HTTPResponse(BytesIO(content), {"content-encoding": coding}, preload_content=False)
    try:
        while piece := await asyncio.to_thread(reader.read, _PIECE_BYTES):
            yield piece
    except DecodeError:
        raise RequestError(f"the body is not in its Content-Encoding, {coding}") from None


def as_utf8(content: bytearray, content_type: str) -> bytes | bytearray:
    options = parse_options_header(content_type.lower())[1]
    if (charset := options.get(b"charset", b"").decode("latin-1")) in ("", "utf-8"):
        return content
    try:
        if not _CHARSET.fullmatch(charset):
            raise LookupError
        return content.decode(charset).encode()
    except LookupError:
        message = f"the Content-Type's charset {charset:.100} is not supported: use utf-8"
        raise HTTPException(415, message) from None
    except UnicodeError:
        raise RequestError(f"the body is not in its Content-Type's charset, {charset}") from None
