"""HTTP as clients and proxies speak it."""

import gzip
import http.client
import json
import random
import socket
import ssl
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event

import brotli
import httpx
import pytest
from urllib3.response import zstd

from onward.cli.serve import listen
from tests.launch import Server, wait_for

PATH = "/v1/completions"
FIELDS = {"prompt": "Café", "max_tokens": 1, "temperature": 0, "echo": True}
TEXT = json.dumps(FIELDS, ensure_ascii=False)
BODY = TEXT.encode()
JSON = {"content-type": "application/json"}
H2C = "Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n"
JAVA = """
import java.net.URI;
import java.net.http.*;
class Post {
  public static void main(String[] words) throws Exception {
    var client = HttpClient.newHttpClient();
    for (boolean expects : new boolean[] {false, true, false}) {
      var request = HttpRequest.newBuilder(URI.create(words[0])).expectContinue(expects)
        .header("Authorization", "Bearer red").header("Content-Type", "application/json")
        .POST(HttpRequest.BodyPublishers.ofString("{\\"prompt\\": \\"Hi\\"}")).build();
      System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).statusCode());
    }
  }
}
"""


@pytest.fixture(scope="module")
def keyed(tiny_model):
    flags = "--api-key red --max-num-seqs 1 --speculate off --served-model-name /models//tiny/"
    with Server(tiny_model, *flags.split()) as running:
        running.client.api_key, running.http.headers["authorization"] = "red", "Bearer red"
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture
def wire(keyed):
    url = keyed.http.base_url
    with socket.create_connection((url.host, url.port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection


def head(more="", target=PATH, version="1.1", body=BODY, key="red"):
    length = "" if "chunked" in more else f"Content-Length: {len(body)}\r\n"
    fields = f"Host: x\r\nAuthorization: Bearer {key}\r\nContent-Type: application/json\r\n"
    return f"POST {target} HTTP/{version}\r\n{fields}{length}{more}\r\n".encode()


def chunked(body):
    return b"".join(b"%x;a=b\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))


def read(wire):
    with closing(http.client.HTTPResponse(wire)) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def is_answered(reply):
    return reply.json()["choices"][0]["text"].startswith("Café")


def cause(reply, status):
    assert reply.status_code == status
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("offer", ["", H2C, "Connection: upgrade\r\nUpgrade: websocket\r\n"])
def test_an_offer_to_upgrade_is_passed_over_however_the_bytes_come(wire, offer, seed):
    rng = random.Random(seed)
    sized, streamed = head(offer) + BODY, head(offer + "Transfer-Encoding: chunked\r\n")
    for data in (sized, streamed + chunked(BODY), sized):
        while data:
            data = data[wire.send(data[: rng.randint(1, 8**seed)]) :]
        assert is_answered(read(wire))


@pytest.mark.slow
def test_javas_default_client(keyed, tmp_path):
    (tmp_path / "Post.java").write_text(JAVA)
    printed = subprocess.check_output(["java", tmp_path / "Post.java", keyed.url + PATH])
    assert printed.split() == [b"200"] * 3


def test_pipelined_requests_are_answered_in_order_and_end_with_their_connection(keyed, wire):
    endless = json.dumps({"prompt": "Hi", "max_tokens": 8000, "n": 99, "ignore_eos": True}).encode()
    wire.sendall(head(H2C) + BODY + head(body=endless) + endless + head() + BODY)
    assert is_answered(read(wire))
    wait_for(lambda: keyed.metric("vllm:num_requests_running"))
    wire.close()
    wait_for(lambda: not keyed.metric("vllm:num_requests_waiting"), 20)


def test_expect_continue(wire):
    wire.sendall(head("Expect: 100-Continue\r\n"))
    assert wire.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.sendall(BODY)
    assert is_answered(read(wire))
    wire.sendall(head("Expect: 100-continue\r\n", key="wrong"))
    refusal = read(wire)
    assert (refusal.status_code, refusal.headers["connection"]) == (401, "close")


@pytest.mark.parametrize("stream", [False, True])
def test_http_1_0_gets_no_chunks(wire, stream):
    body = json.dumps(FIELDS | {"stream": stream}).encode()
    wire.sendall(head("Expect: 100-continue\r\n", version="1.0", body=body) + body)
    headers, _, content = b"".join(iter(lambda: wire.recv(9999), b"")).partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 200")
    assert b"chunked" not in headers
    assert content.endswith(b"}\n\ndata: [DONE]\n\n" if stream else b"}}")


@pytest.mark.parametrize(
    "target", [f"{PATH}/", f"/{PATH}", "/v1//completions//?a=b", f"http://x:1{PATH}"]
)
def test_each_spelling_of_a_path(wire, target):
    wire.sendall(head(target=target) + BODY)
    assert is_answered(read(wire))


def test_slashes_open_no_door_and_keep_a_models_name(keyed):
    assert httpx.get(f"{keyed.url}//health/").is_success
    assert httpx.get(f"{keyed.url}//v1/models/").status_code == 401
    assert keyed.http.get("/v1/models/").json()["data"][0]["id"] == keyed.model
    assert keyed.client.models.retrieve(keyed.model).id == keyed.model
    assert keyed.http.get("/v1/models/tiny").status_code == 404


def test_a_wrong_path_or_method_is_told_the_right_one(keyed):
    for path in ("/chat/completions", "/v1/v1/chat/completions"):
        assert "did you mean /v1/chat/completions?" in cause(keyed.http.post(path), 404)
    assert "POST, not GET" in cause(keyed.http.get(PATH), 405)


def test_head_and_options(keyed, wire):
    for path in ("/health", "/v1/models"):
        got, heads = keyed.http.get(path), keyed.http.head(path)
        assert heads.is_success
        assert heads.headers["content-length"] == got.headers["content-length"]
    options = keyed.http.options(PATH)
    assert (options.status_code, options.headers["allow"]) == (204, "OPTIONS, POST")
    assert options.headers["keep-alive"] == "timeout=600"
    wire.sendall(b"OPTIONS * HTTP/1.1\r\nauthorization: Bearer red\r\n\r\n")
    assert read(wire).status_code == 204


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "bEARER  red"}, 200),
        ({"api-key": "red"}, 200),
        ({"X-Api-Key": "red", "authorization": "Bearer placeholder"}, 200),
        ({"api-key": "blue"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_each_header_for_a_key(keyed, headers, status):
    assert httpx.get(f"{keyed.url}/v1/models", headers=headers).status_code == status


CODINGS = [
    ("gzip", gzip.compress),
    ("X-GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: brotli.compress(data, quality=1)),
    ("zstd", zstd.compress),
    ("zstd, identity, gzip", lambda data: gzip.compress(zstd.compress(data))),
]


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
def test_a_compressed_body_is_served_up_to_the_limit(keyed, coding, compress):
    def post(content):
        return keyed.http.post(PATH, content=content, headers=JSON | {"content-encoding": coding})

    assert is_answered(post(compress(BODY + b" " * 999_999)))
    assert "decompressed body" in cause(post(compress(b" " * (33 << 20))), 413)
    assert "Content-Encoding" in cause(post(BODY), 400)
    assert post(compress(BODY)[:20]).status_code == 400


def test_other_codings(keyed, wire):
    wire.sendall(head("Transfer-Encoding: gzip, chunked\r\n") + chunked(gzip.compress(BODY)))
    assert is_answered(read(wire))
    mistaken = JSON | {"content-encoding": "UTF-8"}
    assert is_answered(keyed.http.post(PATH, content=BODY, headers=mistaken))
    for coding in ("compress", "gzip, gzip, gzip"):
        reply = keyed.http.post(PATH, content=BODY, headers=JSON | {"content-encoding": coding})
        assert f"Content-Encoding {coding}" in cause(reply, 415)


@pytest.mark.parametrize(
    ("label", "charset"),
    [
        (None, "utf-8"),
        ("application/x-www-form-urlencoded", "utf-8"),
        ("text/plain;charset=UTF-8", "utf-8"),
        ('Application/JSON ; Charset="UTF8"', "utf-8-sig"),
        ("application/vnd.api+json", "utf-8"),
        ("text/plain; charset=ISO-8859-1", "latin-1"),
        ("application/json; charset=utf-16", "utf-16"),
    ],
)
def test_each_label_of_json(keyed, label, charset):
    headers = {"content-type": label} if label else {}
    assert is_answered(keyed.http.post(PATH, content=TEXT.encode(charset), headers=headers))


@pytest.mark.parametrize(
    ("label", "status"),
    [
        ("application/xml", 400),
        ("application/json; charset=us-ascii", 400),
        ("application/json; charset=punycode", 415),
        ("application/json; charset=iso-8859-99", 415),
    ],
)
def test_a_wrong_label_is_named(keyed, label, status):
    reply = keyed.http.post(PATH, content=BODY, headers={"content-type": label})
    assert "Content-Type" in cause(reply, status)


@pytest.mark.parametrize("label", [{}, {"content-type": "text/plain"}])
@pytest.mark.parametrize(
    "sign",
    [
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"referer": "http://page.invalid/"},
        {"user-agent": "Mozilla/5.0"},
    ],
)
def test_a_page_cannot_post_even_if_its_origin_was_removed(keyed, label, sign):
    assert keyed.http.post(PATH, content=BODY, headers=label | sign).status_code in (400, 403)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"GET /health HTTP/1.1\r\nbad name: x\r\n\r\n", "header"),
        (b"GET /caf\xc3\xa9 HTTP/1.1\r\n\r\n", "url"),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", "connect"),
        (head("Transfer-Encoding: chunked\r\nContent-Length: 1\r\n"), "content-length"),
    ],
)
def test_what_is_not_http_is_named(wire, data, words):
    wire.sendall(data)
    assert words in cause(read(wire), 400).lower()


def test_http_2_is_told_to_use_1_1(keyed, wire):
    wire.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    frames = b"".join(iter(lambda: wire.recv(999), b""))
    assert (frames[3], frames[12], frames[25]) == (0x4, 0x7, 0xD)
    keyed.wait_for_output("HTTP/2 is not served")


def test_tls_is_named(keyed, wire):
    with pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(wire, server_hostname="localhost")
    keyed.wait_for_output("use http://, not https://")


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("host", ["::", "[::]"])
def test_the_ipv6_wildcard_takes_ipv4_too(host):
    with listen(host, 0, may_be_public=True) as listener:
        for own in ("127.0.0.1", "::1"):
            with socket.create_connection((own, listener.getsockname()[1]), 60):
                listener.accept()[0].close()


@pytest.mark.slow
def test_a_queued_stream_gets_comments_that_clients_skip(keyed):
    options = {"max_tokens": 8000, "extra": {"ignore_eos": True, "priority": -1}}
    crowd, may_leave = keyed.complete(["Hello"] * 4, stream=True, n=128, **options), Event()

    def read_crowd():
        """Unread, it would be paused and give up its place."""
        with crowd:
            next(chunk for chunk in crowd if may_leave.is_set())

    with ThreadPoolExecutor(1) as reader, ExitStack() as stack:
        reader.submit(read_crowd)
        stack.callback(may_leave.set)
        queued = keyed.complete("Hello", stream=True, max_tokens=3)
        with keyed.http.stream("POST", PATH, json=FIELDS | {"stream": True}) as raw:
            lines = raw.iter_lines()
            assert next(lines) == ": keep-alive"
            may_leave.set()
            assert "data: [DONE]" in list(lines)
    assert list(queued)[-1].choices[0].finish_reason == "length"
