"""A client and an endpoint over real sockets. The test's own thread plays the worker."""

import dataclasses
import gc
import itertools
import os
import secrets
import signal
import socket
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import Mock

import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import example, given

from onward_protocol.codec import MAX_FRAME_BYTES
from onward_protocol.control import FROM_WORKER, TO_WORKER, BatchFailure, Transport
from onward_protocol.errors import OnwardError, ProtocolError, WorkerError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.transport import curve, ring
from onward_protocol.transport.client import WorkerClient
from onward_protocol.transport.endpoint import MAX_HEADER_BYTES, WorkerEndpoint
from tests.protocol.messages import (
    LIMITS,
    altered,
    contents,
    leaves,
    mixed_batch,
    prompt_batches,
    seeded,
)

each_transport = pytest.mark.parametrize("transport", list(Transport))


class Worker:
    def __init__(self, address, stack):
        self.address, self.stack, self.limits = address, stack, LIMITS
        self.endpoint = stack.enter_context(closing(WorkerEndpoint(address)))

    def answer(self):
        """Answers one message, and returns what it held."""
        client, message = self.endpoint.receive(self.limits)
        seen = contents(message)
        if isinstance(message, ForwardInput):
            assert all(a.flags.writeable for a in leaves(message) if isinstance(a, np.ndarray))
            message = ForwardOutput(message.meta.batch_id, tokens=message.token_ids)
        self.endpoint.answer(client, message)
        return seen

    def serve_during(self, call, *arguments):
        with ThreadPoolExecutor() as pool:
            future = pool.submit(call, *arguments)
            while not future.done():
                if delivery := self.endpoint.receive(self.limits, wait=False):
                    self.endpoint.answer(*delivery)
            return future.result()

    def connect(self, transport):
        client = self.serve_during(WorkerClient, self.address, transport, 30)
        return self.stack.enter_context(client)

    def assert_serves(self, client):
        client.send(mixed_batch())
        assert self.answer() == contents(mixed_batch())
        assert client.receive().tokens.tolist() == mixed_batch().token_ids.tolist()


@pytest.fixture
def folder():
    # pytest's own temporary paths can be too long for a socket.
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def worker(folder):
    with ExitStack() as stack:
        yield Worker(f"ipc://{folder}/worker", stack)


def numbered(batch_id):
    return altered(ForwardInput.from_prompts([[batch_id]], 4), "meta.batch_id", batch_id)


def mapped_rings():
    return Path("/proc/self/maps").read_text().count("onward-ring")


def test_both_transports_deliver_the_same_bits(worker):
    clients = [worker.connect(transport) for transport in Transport]

    @seeded
    @given(prompt_batches)
    @example(ForwardInput.from_prompts([], 4))
    @example(mixed_batch())
    def check(batch):
        for client in clients:
            assert client.info == LIMITS
            client.send(batch)
            assert worker.answer() == contents(batch)
            assert client.receive().tokens.tolist() == batch.token_ids.tolist()

    check()


def test_shared_memory_sends_no_payload_frame_unless_a_slot_is_too_small(worker):
    length = ring.SLOT_BYTES // 4
    sizes = ["max_model_len", "max_num_batched_tokens", "num_blocks"]
    worker.limits = dataclasses.replace(LIMITS, **dict.fromkeys(sizes, length))
    client = worker.connect(Transport.SHM)
    for prompt, framed in [([1], False), ([1] * length, True), ([2], False)]:
        client.send(batch := ForwardInput.from_prompts([prompt], 4))
        message = worker.endpoint.receive(worker.limits).message
        assert contents(message) == contents(batch)
        assert isinstance(message.token_ids.base, bytearray) == framed


def test_slots_and_frames_queued_together_arrive_in_order(worker, monkeypatch):
    client = worker.connect(Transport.SHM)
    for framed in itertools.product([False, True], repeat=ring.SLOTS):
        for number, too_big in enumerate(framed):
            monkeypatch.setattr(ring, "SLOT_BYTES", 0 if too_big else 1 << 20)
            client.send(numbered(number))
        for _ in framed:
            worker.answer()
        assert [client.receive().batch_id for _ in framed] == list(range(ring.SLOTS))


def test_a_batch_that_no_worker_accepts_is_refused_by_the_client(worker):
    client = worker.connect(Transport.MSGPACK)
    with pytest.raises(ProtocolError, match="bytes"):
        client.send(altered(mixed_batch(), "token_ids", np.zeros(MAX_FRAME_BYTES // 4, np.int32)))
    worker.assert_serves(client)


@each_transport
def test_an_inconsistent_batch_fails_alone(worker, transport):
    client = worker.connect(transport)
    client.send(altered(mixed_batch(), "token_ids", [1, 2, 3, 100]))
    reason = "token_ids holds 100, outside -1 to 99"
    assert worker.answer() == contents(BatchFailure(7, reason))
    with pytest.raises(WorkerError, match=reason):
        client.receive()
    worker.assert_serves(client)


HEADER, PAYLOAD = TO_WORKER.to_frames(mixed_batch())
UNREADABLE = {
    "truncated": [HEADER, PAYLOAD[:100]],
    "lies outside": [HEADER, b""],
    "malformed": [HEADER[:-3], PAYLOAD],
    "protocol version": [msgpack.packb(["0.0", "Hello", []]), b""],
    "Unknown": [msgpack.packb([TO_WORKER.version, "Unknown", []]), b""],
    "longer than": [bytes(MAX_HEADER_BYTES + 1), b""],
    "neither": [b""],
    "nor a shared-memory slot": [bytes([ring.SLOTS]) + HEADER],
    "a payload frame": [HEADER, PAYLOAD, b""],
}


@each_transport
@pytest.mark.parametrize("reason", UNREADABLE)
def test_an_unreadable_message_gets_an_error_reply(worker, transport, reason):
    client = worker.connect(transport)
    client.socket.send_multipart(UNREADABLE[reason])
    worker.answer()
    failure = FROM_WORKER.decode(*client.socket.recv_multipart())
    assert failure.batch_id is None
    assert reason in failure.reason
    worker.assert_serves(client)


@each_transport
def test_a_full_ring_holds_the_sender_back_and_overwrites_nothing(worker, transport):
    client = worker.connect(transport)
    for batch_id in range(ring.SLOTS):
        client.send(numbered(batch_id))
    for batch_id in range(ring.SLOTS):
        assert worker.answer() == contents(numbered(batch_id))
        client.send(numbered(ring.SLOTS + batch_id))
    assert [client.receive().batch_id for _ in range(ring.SLOTS)] == list(range(ring.SLOTS))


def assert_closed(client):
    for call in (client.receive, lambda: client.send(numbered(2))):
        with pytest.raises(OnwardError, match="connect again"):
            call()


@each_transport
@pytest.mark.parametrize("in_flight", [0, ring.SLOTS])
def test_a_timeout_closes_the_client(worker, transport, in_flight):
    client = worker.connect(transport)
    with pytest.raises(OnwardError, match="no batch"):
        client.receive()
    for batch_id in range(in_flight):
        client.send(numbered(batch_id))
    client.socket.setsockopt(zmq.RCVTIMEO, 20)
    with pytest.raises(TimeoutError):
        client.forward(numbered(1))
    assert_closed(client)


@each_transport
def test_ctrl_c_closes_the_client(worker, transport, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    client = worker.connect(transport)
    client.send(numbered(1))
    ctrl_c = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    ctrl_c.start()
    with pytest.raises(KeyboardInterrupt):
        client.receive()
    worker.answer()
    assert_closed(client)
    worker.assert_serves(worker.connect(transport))


@each_transport
def test_a_restart_is_named(worker, transport):
    client = worker.connect(transport)
    worker.endpoint.close()
    with client.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as reconnections:
        restarted = Worker(worker.address, worker.stack)
        assert reconnections.poll(30_000)
        client.socket.disable_monitor()
    with pytest.raises(WorkerError, match="may have restarted"):
        restarted.serve_during(client.forward, numbered(1))
    restarted.assert_serves(restarted.connect(Transport.SHM))


def test_prompts_must_hold_integers():
    with pytest.raises(TypeError, match="integer"):
        ForwardInput.from_prompts([[1.7]], 4)
    assert ForwardInput.from_prompts([np.array([3, 4])], 4).token_ids.tolist() == [3, 4]


def test_a_missing_worker_times_out(folder):
    with pytest.raises(TimeoutError, match="no reply from"):
        WorkerClient(f"ipc://{folder}/absent", timeout=0.02)


def test_a_malformed_address_is_named():
    with pytest.raises(OnwardError, match="cannot connect to nonsense"):
        WorkerClient("nonsense")


def test_a_ring_goes_with_its_client(worker):
    gc.collect()  # Tracebacks from earlier tests can hold rings.
    before = mapped_rings()
    client = worker.connect(Transport.SHM)
    worker.assert_serves(client)
    assert mapped_rings() == before + 2
    client.close()
    assert worker.endpoint.receive(LIMITS, wait=False) is None
    assert mapped_rings() == before


def test_a_ring_that_could_shrink_is_refused(worker):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as handover,
        os.fdopen(os.memfd_create("r"), "wb") as file,
    ):
        file.truncate(ring.SLOTS * ring.SLOT_BYTES)
        handover.connect(ring.handover_path(worker.address))
        socket.send_fds(handover, [b"client"], [file.fileno()])
        assert worker.serve_during(handover.recv, 1) == b""
    worker.assert_serves(worker.connect(Transport.SHM))


def test_sockets_are_for_their_owner_alone_and_go_on_close(worker, folder):
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600, 0o600]
    worker.endpoint.close()
    assert not list(folder.iterdir())


def test_a_path_in_use_is_left_alone(worker, folder):
    (folder / "notes").write_text("keep")
    for name in ("worker", "notes"):
        with pytest.raises(OnwardError, match="in use"):
            WorkerEndpoint(f"ipc://{folder}/{name}")
    assert (folder / "notes").read_text() == "keep"
    worker.assert_serves(worker.connect(Transport.SHM))


def test_sockets_left_by_a_killed_worker_are_replaced(folder):
    for name in ("worker", "worker.ring"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
            stale.bind(str(folder / name))
    with ExitStack() as stack:
        worker = Worker(f"ipc://{folder}/worker", stack)
        worker.assert_serves(worker.connect(Transport.SHM))


@pytest.fixture
def loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def locked(loopback, monkeypatch):
    monkeypatch.setenv(curve.KEY_VARIABLE, secrets.token_hex(32))
    with ExitStack() as stack:
        yield Worker(loopback, stack)


def test_loopback_tcp_carries_frames_only(loopback):
    with ExitStack() as stack:
        worker = Worker(loopback, stack)
        worker.assert_serves(worker.connect(None))
        with pytest.raises(OnwardError, match="needs an ipc"):
            worker.connect(Transport.SHM)
        with pytest.raises(OnwardError, match="need the same ONWARD_WORKER_KEY"):
            WorkerClient(loopback, key=secrets.token_hex(32))


def test_only_a_client_with_the_key_is_served(locked, monkeypatch):
    key = os.environ[curve.KEY_VARIABLE]
    monkeypatch.delenv(curve.KEY_VARIABLE)
    for wrong in (None, secrets.token_hex(32)):
        with pytest.raises(OnwardError, match="need the same ONWARD_WORKER_KEY"):
            WorkerClient(locked.address, key=wrong)
    with locked.serve_during(lambda: WorkerClient(locked.address, key=key)) as client:
        assert client.socket.mechanism == zmq.CURVE
        locked.assert_serves(client)


def test_the_workers_public_key_is_not_enough(locked, monkeypatch):
    public = curve.find_keys(locked.address, listens=False).peer
    for name, value in curve.environment(curve.new_secret(), {locked.address: public}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(OnwardError, match="refused the connection"):
        WorkerClient(locked.address)
    assert locked.endpoint.receive(LIMITS, wait=False) is None


def test_threads_that_listen_at_once_start_one_zap_handler():
    context, handler = Mock(), Mock(recv_multipart=threading.Event().wait)
    context.socket.side_effect = lambda _: time.sleep(0.05) or handler
    keys = curve.CurveKeys(curve.new_secret(), "peer")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: curve.secure(Mock(context=context), keys, listens=True), range(4)))
    handler.bind.assert_called_once()


def test_the_largest_frame_survives_encryption(locked):
    client = locked.connect(None)
    client.socket.send_multipart([HEADER, bytes(PAYLOAD).ljust(MAX_FRAME_BYTES, b"\0")])
    assert locked.answer() == contents(mixed_batch())


@pytest.fixture
def unplugged(monkeypatch):
    for call in ("bind", "connect"):
        monkeypatch.setattr(zmq.Socket, call, lambda *_: pytest.fail("used the address"))


@pytest.mark.parametrize("end", [WorkerEndpoint, WorkerClient])
@pytest.mark.parametrize("key", ["", "hunter2", "0" * 64, "0123456789abcdef", "long phrase " * 9])
@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "192.0.2.1", "eth0", "0:1@127.0.0.1"])
def test_beyond_loopback_a_strong_key_is_needed(unplugged, monkeypatch, end, key, host):
    monkeypatch.setenv(curve.KEY_VARIABLE, key)
    with pytest.raises(OnwardError, match=r"ONWARD_WORKER_KEY.*openssl rand -hex 32"):
        end(f"tcp://{host}:5555")


@pytest.mark.parametrize("address", ["udp://127.0.0.1:5555", "ipc://@abstract", "ipc://*", ""])
def test_an_address_that_cannot_be_guarded_is_never_bound(unplugged, address):
    with pytest.raises(OnwardError, match="use ipc://PATH or tcp://HOST:PORT"):
        WorkerEndpoint(address)
