"""A stdout or stderr that takes nothing harms no process, and a healthy one misses nothing."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack

import httpx
import psutil
import pytest

from onward_protocol import WorkerClient
from tests.launch import ONWARD, wait_for

PROTECT = "import os, sys; from onward_protocol.runtime import logs; logs.protect(1, 2)\n"
CLOSING = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh"]
UNREAD = ["unread pipe", "non-blocking unread pipe", "unread terminal"]
NOISE = """
import subprocess, traceback, warnings, tqdm
for number in tqdm.trange(100):
    print("x" * 99_999); os.write(2, b"y" * 99_999 + b"\\n"); warnings.warn(str(number))
traceback.print_stack()
subprocess.run(["seq", "100000"], check=True, stdout=logs.relayed(2))
"""


@pytest.fixture
def broken():
    """Gives a descriptor that takes nothing, in the way named."""
    with ExitStack() as stack:

        def make(kind):
            if kind == "full disk":
                return stack.enter_context(open("/dev/full", "wb")).fileno()  # noqa: PTH123
            outlet, inlet = pty.openpty() if kind == "unread terminal" else os.pipe()
            stack.callback(os.close, inlet)
            if kind == "closed pipe":
                os.close(outlet)
            else:
                stack.callback(os.close, outlet)
            if kind.endswith("unread pipe"):
                os.write(inlet, bytes(fcntl.fcntl(inlet, fcntl.F_GETPIPE_SZ)))
            os.set_blocking(inlet, not kind.startswith("non-blocking"))
            return inlet

        yield make


def run(program, **options):
    return subprocess.run([sys.executable, "-c", PROTECT + program], timeout=60, **options)


@pytest.mark.parametrize(
    "kind",
    ["full disk", "closed pipe", *(pytest.param(k, marks=pytest.mark.slow) for k in UNREAD)],
)
def test_no_writer_blocks_or_fails(broken, kind):
    sink = broken(kind)
    assert run(NOISE, stdout=sink, stderr=sink).returncode == 0


def test_closed_descriptors_go_to_no_other_file(tmp_path):
    program = f"{PROTECT}file = open(sys.argv[1], 'w'); os.write(1, b'a'); os.write(2, b'b')"
    subprocess.run([*CLOSING, sys.executable, "-c", program, tmp_path / "file"], check=True)
    assert not (tmp_path / "file").read_text()


def test_python_can_print_to_a_stream_that_was_closed():
    program = f"{PROTECT}for stream in sys.stdout, sys.stderr: stream.isatty(); stream.write('a')"
    subprocess.run([*CLOSING, sys.executable, "-c", program], check=True)


def test_last_lines_arrive_in_order():
    result = run("for n in range(50_000): print(n)\n1 / 0", capture_output=True, text=True)
    assert result.stdout.split() == list(map(str, range(50_000)))
    assert result.stderr.endswith("ZeroDivisionError: division by zero\n")


def test_a_fatal_signal_is_reported():
    program = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    assert b"Fatal Python error: Aborted" in run(program, capture_output=True).stderr


def test_a_reader_that_returns_gets_the_newest_lines_and_hears_of_the_rest():
    program = "for n in range(9000): print(f'{n:999}')\nprint(file=sys.stderr); sys.stdin.read()"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-uc", PROTECT + program], text=True, **pipes) as child:
        child.stderr.readline()
        lines = child.communicate()[0].splitlines()
    assert any("dropped" in line for line in lines)
    assert lines[-4000:] == [f"{n:999}" for n in range(5000, 9000)]


def test_a_terminal_stays_a_terminal():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (20, 123))
    run("print(os.get_terminal_size().columns)", stdout=terminal, check=True)
    assert os.read(screen, 100) == b"123\r\n"
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full disk", "closed pipe", "unread pipe", "closed"])
def test_a_server_starts_recovers_and_stops_with_no_log(tiny_model, broken, kind):
    def listening():
        assert server.poll() is None
        return [s.laddr.port for s in server.net_connections("tcp") if s.status == "LISTEN"]

    sink, body = broken(kind), {"prompt": "Hello", "max_tokens": 2}
    command = [*(CLOSING if kind == "closed" else []), ONWARD, "serve", tiny_model, "--port", "0"]
    with psutil.Popen(command, stdout=sink, stderr=sink) as server:
        try:
            [port] = wait_for(listening)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as http:
                wait_for(lambda: http.get("/health").is_success, 600)
                [worker] = [c for c in server.children() if "onward-worker-0" in c.cmdline()[0]]
                worker.kill()
                assert http.post("/v1/completions", json=body).is_success
                assert http.get("/health/live").is_success
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        finally:
            if server.poll() is None:
                server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full disk", "unread pipe"])
def test_generate_prints_its_reply_with_no_log(tiny_model, broken, kind):
    command = [ONWARD, "generate", tiny_model, "Hello", "--max-tokens", "3", "--seed", "1"]
    assert subprocess.check_output(command, stderr=broken(kind), timeout=600).strip()


@pytest.mark.slow
def test_a_worker_alone_serves_with_no_log(tiny_model, broken, tmp_path):
    address, sink = f"ipc://{tmp_path}/w", broken("full disk")
    command = [ONWARD, "worker", tiny_model, "--bind", address, "--max-model-len", "64"]
    with subprocess.Popen(command, stdout=sink, stderr=sink) as worker:
        try:
            with WorkerClient(address) as client:
                assert client.info.max_model_len == 64
        finally:
            worker.terminate()
    assert worker.returncode == 0
