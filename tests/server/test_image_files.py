"""From a URL to pixels, with no model: fetching, decoding, cutting, and the budget for pixels."""

import asyncio
import base64
import struct
import threading
import zlib
from contextlib import AsyncExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers import Idefics3ImageProcessorPil, Qwen2VLImageProcessorPil

from onward.errors import OverloadedError, RequestError
from onward.inputs import pixel_budget
from onward.inputs.images import sources
from onward.inputs.images.containers import MAX_PARTS, bare_jpeg, bare_png
from onward.inputs.images.picture import Picture
from onward.inputs.images.processors import MAX_GRID_TOKENS, Grid, Tiles
from onward.inputs.images.sources import Sources
from onward.inputs.pixel_budget import PixelBudget
from onward.inputs.prompt import PlacedImage, Prompt
from onward_protocol.errors import OnwardError
from tests.image_models import file_of, picture

SMALL = picture(24, 16)
PNG = file_of(SMALL)
JPEG = file_of(SMALL, "JPEG", progressive=True, restart_marker_blocks=1)
WEBP = file_of(SMALL, "WEBP")
GIF = file_of(SMALL, "GIF")
FRAME = 13 + 3 * 256
"""Where the GIF's palette ends."""
RAW = {"do_rescale": False, "do_normalize": False}
sizes = st.tuples(st.integers(1, 200), st.integers(1, 200))


def decoded(content):
    return np.asarray(Picture(0, content).decode())


@settings(max_examples=60)
@given(sizes, st.sampled_from([31, 64, 100]), st.booleans())
def test_tiles_are_those_of_transformers(size, edge, low):
    given = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 32}}
    processor = Idefics3ImageProcessorPil(**given, **RAW, do_image_splitting=not low)
    tower = {"vision_config": {"image_size": 32, "patch_size": 4}}
    layout = Tiles.model_validate(given | tower).lay_out(size, "<image>", low_detail=low)
    tiles = np.stack(layout.apply(image := picture(*size)))
    expected = processor(image, return_row_col_info=True)
    np.testing.assert_array_equal(tiles.transpose(0, 3, 1, 2), expected.pixel_values[0])
    assert layout.nbytes == tiles.nbytes
    assert (
        not layout.boxes or f"<row_{expected.rows[0][0]}_col_{expected.cols[0][0]}>" in layout.text
    )


@settings(max_examples=60)
@given(sizes)
def test_a_grid_is_that_of_transformers(size):
    given = {"min_pixels": 3136, "max_pixels": 20_000}
    processor, image = Qwen2VLImageProcessorPil(**given, **RAW), picture(*size)
    [whole] = Grid.model_validate(given).lay_out(size, "", low_detail=False).apply(image)
    ours, expected = processor(whole, do_resize=False), processor(image)
    np.testing.assert_array_equal(ours.image_grid_thw, expected.image_grid_thw)
    np.testing.assert_array_equal(ours.pixel_values, expected.pixel_values)


def test_a_grid_is_bounded_whatever_the_checkpoint_allows():
    processor = Grid.model_validate({"max_pixels": 12_845_056})
    assert processor.lay_out((1920, 1080), "", low_detail=False).grid == (69, 39)
    for low, most in ((False, MAX_GRID_TOKENS), (True, 256)):
        assert (
            0.9 * most < np.prod(processor.lay_out((8000, 6000), "", low_detail=low).grid) <= most
        )


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = file_of(SMALL, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(BytesIO(content)))
    assert Picture(0, content).size == expected.size
    np.testing.assert_array_equal(decoded(content), expected)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 255, 51), "PNG", {}, (204, 204, 255)),
        ("RGBA", (9, 9, 9, 0), "WEBP", {"lossless": True}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", (10, 20, 30), "PNG", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "PNG", {"transparency": 0}, (255, 255, 255)),
        ("P", (10, 20, 30), "GIF", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "GIF", {"transparency": 0, "disposal": 2}, (255, 255, 255)),
        ("L", 70, "GIF", {"comment": "a" * 999, "loop": 0}, (70, 70, 70)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("L", 70, "JPEG", {}, (70, 70, 70)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("I;16", 70 * 257, "PNG", {}, (70, 70, 70)),
        ("I;16", 999, "PNG", {"transparency": 999}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("RGB", (0, 0, 0), "JPEG", {"exif": b"Exif\0\0broken"}, (0, 0, 0)),
    ],
)
def test_colours(mode, colour, kind, options, expected):
    content = file_of(Image.new(mode, (8, 8), colour), kind, **options)
    np.testing.assert_array_equal(decoded(content), np.full((8, 8, 3), expected))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("GIF", {"interlace": True}), ("PNG", {}), ("WEBP", {"lossless": True}), ("MPO", {})],
)
def test_of_several_frames_the_first_is_seen(kind, options):
    content = file_of(SMALL, kind, save_all=True, append_images=[picture(24, 16, 1)], **options)
    reference = Image.open(BytesIO(content))
    assert reference.n_frames == 2
    np.testing.assert_array_equal(decoded(content), reference.convert("RGB"))


def test_what_a_gifs_frame_leaves_uncovered_is_transparent():
    """As ImageMagick writes a cropped image."""
    size, place = struct.pack("<HH", 30, 20), struct.pack("<HH", 6, 4)
    content = GIF[:6] + size + GIF[10 : FRAME + 1] + place + GIF[FRAME + 5 :]
    expected = Image.new("RGB", (30, 20), "white")
    expected.paste(Image.open(BytesIO(GIF)), (6, 4))
    np.testing.assert_array_equal(decoded(content), expected)
    assert np.count_nonzero(Picture(0, content).holes()) == 30 * 20 - 24 * 16


def chunk(kind, content=b""):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def claiming(width, height):
    return PNG[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + PNG[24:29]) + PNG[33:]


def test_metadata_and_junk_never_reach_the_decoder():
    packed = zlib.compress(bytes(1 << 20))
    starts = {b"iCCP": b"a\0\0", b"zTXt": b"a\0\0", b"iTXt": b"a\0\1\0\0\0"}
    extra = b"".join(chunk(kind, start + packed) for kind, start in starts.items()) * 99
    assert bare_png(PNG[:33] + extra + PNG[33:-12] + extra + PNG[-12:] + extra).content == PNG
    scans = b"\xff\xda" * 99
    extra = b"\xff\xfe" + struct.pack(">H", 2 + len(scans)) + scans + b"junk\xff\xff"
    assert bare_jpeg(JPEG[:2] + extra + JPEG[2:] + scans).content == JPEG
    np.testing.assert_array_equal(decoded(JPEG), Image.open(BytesIO(JPEG)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (file_of(SMALL, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (GIF[:6] + b"\xff" * 4 + GIF[10:], "65535 by 65535 pixels; the limit"),
        (GIF[:FRAME] + b"!\xfe" + b"\1a" * MAX_PARTS + b"\0" + GIF[FRAME:], "chunks or segments"),
        (claiming(100_000, 100_000), "100000 by 100000 pixels; the limit"),
        (claiming(2010, 10), "aspect ratio"),
        (claiming(0, 0), "corrupt PNG"),
        (JPEG[:-2] + JPEG[JPEG.rfind(b"\xff\xda") : -2] * 23, "33 JPEG scans"),
        (JPEG.replace(b"\xff\xc2", b"\xff\xca"), "arithmetic"),
        (JPEG[:2] + (b"\xff\xc0\xff\xff" + bytes(65533)) * 5 + JPEG[2:], "JPEG tables"),
        (JPEG[:2] + b"\xff\xfe\0\2" * MAX_PARTS + JPEG[2:], "chunks or segments"),
        (PNG[:33] + chunk(b"IDAT") * MAX_PARTS + PNG[33:], "chunks or segments"),
        (b"RIFF\0\0\0\1" + WEBP[8:] + b"JUNK\0\0\0\0" * MAX_PARTS, "chunks or segments"),
    ],
    ids=range(13),
)
def test_a_header_is_enough_to_refuse(content, cause):
    with pytest.raises(RequestError, match=f"image 3 .*{cause}"):
        Picture(2, content)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.floats(0, 0.9), st.integers(0, 255))
def test_damage_is_refused_or_leaves_the_promised_size(kind, share, byte):
    content = file_of(SMALL, kind)
    at = int(share * len(content))
    with pytest.raises(RequestError):
        decoded(content[:at])
    with suppress(RequestError):
        damaged = Picture(0, content[:at] + bytes([byte]) + content[at + 1 :])
        assert damaged.decode().size == damaged.size


def read(url, *domains):
    return asyncio.run(Sources(domains).read([url]))


def test_data_urls():
    text = base64.b64encode(content := b"\xfb\xff\xfe" * 40 + b"a").decode()
    wrapped, escaped = base64.encodebytes(content).decode(), text.replace("+", "%2B")
    url_safe = base64.urlsafe_b64encode(content).decode()
    for payload in (text, text.rstrip("="), wrapped, escaped, text.replace("/", "%2f"), url_safe):
        assert read(f"data:image/jpeg;base64,{payload}") == [content]
    for url in ("data:image/png,abc", "data:;base64,a*b=", "data:;base64,é", "data:"):
        with pytest.raises(RequestError, match="base64"):
            read(url)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        path, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(path, 200))
        self.send_header("Location", target or path)
        self.send_header("Set-Cookie", "a=b")
        self.end_headers()
        with suppress(OSError):
            if path == "/stall":
                self.rfile.read()
            self.wfile.write(bytes(2 << 20) if path == "/large" else PNG)

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.seen, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def test_fetching_takes_nothing_from_the_environment(hosts, monkeypatch, tmp_path):
    listed, proxy = hosts
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://{proxy.name}")
    monkeypatch.setenv("no_proxy", "")
    assert read(f"http://{listed.name}/to?/a.png", "127.0.0.1") == [PNG]
    assert [(h["authorization"], h["cookie"]) for h in listed.seen] == [(None, None)] * 2
    assert not proxy.seen


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{other}/a.png", "does not list"),
        ("http://{listed}/to?http://{other}/a.png", "redirected to .* does not list"),
        ("http://{listed}/to?//{other}/a.png", "does not list"),
        ("http://{listed}@{other}/a.png", "credentials"),
        ("http://{listed}/to?ftp://{listed}/a.png", "data, http or https"),
        ("file://{folder}/a.png", "data, http or https"),
        ("{folder}/a.png", "data, http or https"),
        ("http://[", "invalid URL"),
        ("http://{listed}/loop", "more than 5 times"),
        ("http://{listed}/missing", "answered 404"),
        ("http://{listed}/large", "past 1 MiB"),
        ("http://{listed}/stall", "not fetched within"),
    ],
)
def test_refused_urls(hosts, monkeypatch, tmp_path, url, cause):
    listed, other = hosts
    monkeypatch.setattr(sources, "MAX_FETCHED_BYTES", 1 << 20)
    monkeypatch.setattr(sources, "MAX_FETCH_SECONDS", 0.1 if "stall" in url else 60)
    with pytest.raises(RequestError, match=cause):
        read(url.format(listed=listed.name, other=other.name, folder=tmp_path), listed.name)
    assert not other.seen


@pytest.mark.parametrize("domain", ["", "https://a.invalid", "*.a.invalid", "a.invalid,b.invalid"])
def test_a_listed_domain_is_one_host(domain):
    with pytest.raises(OnwardError, match="one host"):
        Sources([domain])


def test_requests_wait_for_room_for_their_pixels(monkeypatch):
    layout = Grid().lay_out(SMALL.size, "", low_detail=False)
    prompt = Prompt(
        [0], images=(PlacedImage(Picture(0, PNG), layout, [0]),), media_bytes=layout.nbytes
    )
    monkeypatch.setattr(pixel_budget, "MAX_HELD_BYTES", 8 * layout.nbytes)
    monkeypatch.setattr(pixel_budget, "MAX_WAITING_BYTES", 6 << 20)

    async def run():
        budget, holding, full = PixelBudget(may_refuse=True), [], asyncio.Barrier(2)

        async def hold():
            async with budget.decoded([prompt], 2, "") as ready:
                holding.append(ready)
                await full.wait()
                assert len(holding) <= 2
                holding.pop()

        tasks = [asyncio.create_task(hold()) for _ in range(6)]
        await asyncio.sleep(0)
        tasks[3].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    kinds = [type(result) for result in asyncio.run(run()) if result is not None]
    assert kinds == [asyncio.CancelledError, OverloadedError]


def test_a_tenant_that_never_lets_go_leaves_room_for_others():
    async def run():
        budget, admitted = PixelBudget(may_refuse=True), []

        async def hold(tenant):
            prompt = Prompt([0], source_bytes=pixel_budget.MAX_HELD_BYTES // 16)
            await stack.enter_async_context(budget.decoded([prompt], 1, tenant))
            admitted.append(tenant)

        async with AsyncExitStack() as stack:
            tasks = [asyncio.create_task(hold(tenant)) for tenant in "a" * 13 + "b" * 5 + "c"]
            await asyncio.sleep(0)
            assert "".join(admitted) == "a" * 8 + "b" * 4 + "c"
            assert isinstance(tasks[12].exception(), OverloadedError)
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        return admitted[13:]

    assert set(asyncio.run(run())) == {"a", "b"}
