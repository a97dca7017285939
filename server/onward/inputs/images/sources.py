"""The files behind image URLs: data URLs, and remote ones on the hosts that the operator lists."""

import asyncio
import binascii
from collections.abc import Iterable
from urllib.parse import unquote

import aiohttp
from yarl import URL

from onward.errors import RequestError
from onward.offload import offload
from onward_protocol.errors import OnwardError

MAX_FETCHED_BYTES = 32 << 20
"""For one request, like the time."""
MAX_FETCH_SECONDS = 30
MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_FETCHING_REQUESTS = 16
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = (b"%2B", b"%2F", b"%3D", b"%2b", b"%2f", b"%3d")
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "accept-encoding": "identity"}


def refusal(place: int | str, cause: str) -> RequestError:
    """`place` is an index among a chat's images, or the name of a form's field."""
    if isinstance(place, str):
        return RequestError(f"the {place} {cause}", place)
    return RequestError(f"image {place + 1} {cause}", "messages")


class Sources:
    def __init__(self, domains: Iterable[str]) -> None:
        self._allowed = {_host_and_port(domain) for domain in domains}
        self._room = asyncio.Semaphore(_FETCHING_REQUESTS)

    async def read(self, urls: list[str]) -> list[bytes]:
        inline = {i: url for i, url in enumerate(urls) if url[:5].lower() == "data:"}
        remote = {i: self._check(i, url) for i, url in enumerate(urls) if i not in inline}
        size = sum(map(len, inline.values()))
        files = await offload(size, lambda: {i: _decode(i, url) for i, url in inline.items()})
        if remote:
            files |= await self._fetch_all(remote)
        return [files[index] for index in range(len(urls))]

    def _check(self, index: int, address: str, base: URL | None = None) -> URL:
        """What is checked is the very object that the client is given."""
        if len(address) > MAX_URL_CHARACTERS:
            raise refusal(index, f"has a remote URL of over {MAX_URL_CHARACTERS} characters")
        try:
            url = base.join(URL(address)) if base else URL(address)
            host, port = url.raw_host, url.port
        except ValueError as error:
            raise refusal(index, f"has an invalid URL: {error!s:.100}") from error
        if url.scheme not in ("http", "https") or not host:
            raise refusal(index, "needs a data, http or https URL")
        if url.raw_user is not None or url.raw_password is not None:
            raise refusal(index, "has credentials in its URL, which are not supported")
        if not self._allowed & {(host, None), (host, port)}:
            place = f"{'is redirected to' if base else 'is on'} {host!r:.100}, port {port}"
            raise refusal(index, f"{place}, which --allowed-media-domains does not list")
        return url

    async def _fetch_all(self, urls: dict[int, URL]) -> dict[int, bytes]:
        files: dict[int, bytes] = {}
        index = min(urls)
        try:
            async with (
                asyncio.timeout(MAX_FETCH_SECONDS),
                self._room,
                aiohttp.ClientSession(
                    headers=_HEADERS,
                    cookie_jar=aiohttp.DummyCookieJar(),
                    auto_decompress=False,
                    trust_env=False,
                ) as client,
            ):
                for index, url in urls.items():
                    room = MAX_FETCHED_BYTES - sum(map(len, files.values()))
                    files[index] = await self._fetch(client, index, url, room)
        except TimeoutError:
            raise refusal(index, f"was not fetched within {MAX_FETCH_SECONDS} s") from None
        except aiohttp.ClientError as error:
            # Only its kind, since its text can quote whatever the host sent.
            raise refusal(index, f"cannot be fetched: {type(error).__name__}") from error
        return files

    async def _fetch(self, client: aiohttp.ClientSession, index: int, url: URL, room: int) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "location" in response.headers:
                    url = self._check(index, response.headers["location"], url)
                    continue
                if response.status != 200:
                    raise refusal(index, f"cannot be fetched: its host answered {response.status}")
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if max(len(content), response.content_length or 0) > room:
                        limit = f"{MAX_FETCHED_BYTES >> 20} MiB"
                        raise refusal(index, f"takes the request's fetched files past {limit}")
                return bytes(content)
        raise refusal(index, f"is redirected more than {MAX_REDIRECTS} times")


def _decode(index: int, url: str) -> bytes:
    """The declared type counts for nothing: clients often give the wrong one."""
    kind, _, payload = url.partition(",")
    if not kind.lower().endswith(";base64"):
        raise refusal(index, "needs a data URL that begins like data:image/png;base64,")
    try:
        # Tools wrap lines, escape or replace the signs, or leave out the padding.
        text = payload.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
        for escape in _ESCAPES if b"%" in text else ():
            text = text.replace(escape, unquote(escape).encode())
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError as error:
        raise refusal(index, f"is not valid base64: {error!s:.100}") from error


def _host_and_port(domain: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{domain}")
        if url.raw_host and not set(domain) & set("/?#@*, "):
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise OnwardError(f"--allowed-media-domains takes one host or host:port, not {domain!r}")
