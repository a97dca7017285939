"""The sending end of a worker's channel, for the scheduler and for users' programs alike."""

import os
import socket
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Self, TypeVar

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from onward_protocol.codec import MAX_FRAME_BYTES, Payload, adopt
from onward_protocol.control import FROM_WORKER, TO_WORKER, BatchFailure, Hello, Transport
from onward_protocol.errors import OnwardError, ProtocolError, WorkerError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_protocol.transport import curve, ring
from onward_protocol.transport.socket_paths import short_address, short_path

Reply = WorkerInfo | ForwardOutput | BatchFailure
Answer = TypeVar("Answer", WorkerInfo, ForwardOutput)

_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Ring:
    """A sender's shared memory. Workers that are sent the same batches can share it."""

    def __init__(self) -> None:
        self._slots: list[memoryview] = []
        self._descriptor: int | None = None
        self._last_written: Payload | None = None

    def descriptor(self) -> int:
        """To hand to workers, until `close`."""
        if self._descriptor is None:
            self._descriptor = ring.create_ring()
            self._slots = ring.map_ring(self._descriptor)
        return self._descriptor

    def write(self, slot: int, payload: Payload) -> None:
        if payload is not self._last_written:
            payload.write(self._slots[slot])
            self._last_written = payload

    def close(self) -> None:
        """The slots stay mapped for as long as this object lives."""
        if self._descriptor is not None:
            os.close(self._descriptor)


class WorkerClient:
    """Sends batches to one worker, which answers them in order.

    `timeout` bounds each wait for a reply, in seconds; None waits for ever. The default transport
    is shared memory on an ipc:// address and msgpack frames on any other. A timeout or an interrupt
    closes the client. `key` is the worker's, for a tcp:// address; by default, ONWARD_WORKER_KEY.
    """

    def __init__(
        self,
        address: str,
        transport: str | None = None,
        timeout: float | None = 300.0,
        shared_ring: Ring | None = None,
        key: str | None = None,
    ) -> None:
        if not address.startswith(("ipc://", "tcp://")):
            raise OnwardError(f"cannot connect to {address}: use ipc://PATH or tcp://HOST:PORT")
        keys = curve.find_keys(address, listens=False, shared=key)
        self._address, self._timeout = address, timeout
        self._sent = self._answered = self._last_relayed = 0
        self._early: deque[Reply] = deque()
        self._ring: Ring | None = None
        self._held = ExitStack()
        self._handover = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        identity = uuid.uuid4().hex.encode()
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.setsockopt(zmq.ROUTING_ID, identity)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.RCVTIMEO, -1 if timeout is None else int(timeout * 1000))
        curve.secure(self.socket, keys, listens=False)
        default = Transport.SHM if address.startswith("ipc://") else Transport.MSGPACK
        with self._exchange():
            shared_memory = Transport(transport or default) is Transport.SHM
            self._connect()
            self.socket.send_multipart(TO_WORKER.to_frames(Hello()))
            self.info = _expect(WorkerInfo, self._read())
            if shared_memory:
                with ExitStack() as own:
                    self._share_ring(identity, shared_ring or own.enter_context(closing(Ring())))

    def forward(self, batch: ForwardInput) -> ForwardOutput:
        self.send(batch)
        return self.receive()

    def send(self, batch: ForwardInput) -> None:
        """Queue a batch. With every slot in flight, this first waits for the oldest reply."""
        self.send_encoded(*TO_WORKER.encode(batch))

    def send_encoded(self, header: bytes, payload: Payload) -> None:
        if payload.size > MAX_FRAME_BYTES:
            # The worker would drop the connection without an answer.
            raise ProtocolError(f"the batch has {payload.size} bytes, over {MAX_FRAME_BYTES}")
        with self._exchange():
            while self._sent - self._answered >= ring.SLOTS:
                self._collect()
            if self._ring and payload.size <= ring.SLOT_BYTES:
                slot = self._sent % ring.SLOTS
                self._ring.write(slot, payload)
                self._announce(bytes([slot]) + header)
            else:
                self.socket.send(header, zmq.SNDMORE)
                self.socket.send(payload.to_bytes())
                self._last_relayed = self._sent + 1
            self._sent += 1

    def receive(self) -> ForwardOutput:
        """The answer to the oldest batch in flight. Raises WorkerError if that batch failed."""
        with self._exchange():
            if not self._early and self._answered < self._sent:
                self._collect()
            reply = self._early.popleft() if self._early else None
        if reply is None:
            raise OnwardError("no batch is waiting for an answer")
        return _expect(ForwardOutput, reply)

    def close(self) -> None:
        self.socket.close()
        self._handover.close()
        self._held.close()
        self._ring = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """Closes the client if cut short, or a late answer would be taken for a later batch's."""
        if self.socket.closed:
            raise OnwardError(f"the connection to {self._address} is closed: connect again")
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _announce(self, notice: bytes) -> None:
        """The handover socket wakes the worker directly, where ZeroMQ wakes two threads first.

        It must not overtake a batch that went through ZeroMQ.
        """
        if self._answered >= self._last_relayed:
            with suppress(ConnectionError):  # A restarted worker explains itself over ZeroMQ.
                self._handover.send(notice)
                return
        self.socket.send(notice)
        self._last_relayed = self._sent + 1

    def _collect(self) -> None:
        self._early.append(self._read())
        self._answered += 1

    def _read(self) -> Reply:
        try:
            header = self.socket.recv()
        except zmq.Again:
            raise self._silence() from None
        return FROM_WORKER.decode(header, adopt(self.socket.recv(copy=False).buffer))

    def _silence(self) -> TimeoutError:
        return TimeoutError(f"no reply from {self._address} in {self._timeout} s")

    def _connect(self) -> None:
        """Left alone, ZeroMQ would try a wrong key again and again, and say nothing."""
        events = f"inproc://handshakes-{uuid.uuid4()}"
        with self.socket.get_monitor_socket(_HANDSHAKES, events) as handshakes:
            handshakes.setsockopt(zmq.RCVTIMEO, self.socket.getsockopt(zmq.RCVTIMEO))
            try:
                self.socket.connect(short_address(self._address, self._held))
                outcome = recv_monitor_message(handshakes)["event"]
            except zmq.Again:
                raise self._silence() from None
            except (OSError, zmq.ZMQError) as error:
                raise OnwardError(f"cannot connect to {self._address}: {error}") from error
            finally:
                self.socket.disable_monitor()
        if outcome != zmq.EVENT_HANDSHAKE_SUCCEEDED and self._address.startswith("tcp://"):
            raise OnwardError(
                f"{self._address} refused the connection: "
                f"the worker and its client need the same {curve.KEY_VARIABLE}"
            )

    def _share_ring(self, identity: bytes, slots: Ring) -> None:
        """The worker keeps the ring mapped for as long as the handover socket stays open."""
        self._handover.settimeout(self._timeout)
        self._handover.connect(short_path(ring.handover_path(self._address), self._held))
        socket.send_fds(self._handover, [identity], [slots.descriptor()])
        self._ring = slots
        if not self._handover.recv(1):
            raise WorkerError("the worker refused the shared-memory ring")


class RanksClient:
    """Sends every batch to all the tensor ranks of one model.

    Those on this host read it from the same slot. At most `ring.SLOTS` batches may be in flight.
    """

    def __init__(self, addresses: Sequence[str], transport: Transport) -> None:
        with closing(Ring()) as shared:
            self.ranks = [
                WorkerClient(
                    address, transport if address.startswith("ipc://") else None, None, shared
                )
                for address in addresses
            ]
        self.info = self.ranks[0].info

    def send(self, batch: ForwardInput) -> None:
        encoded = TO_WORKER.encode(batch)
        for rank in self.ranks:
            rank.send_encoded(*encoded)


def receive_all(clients: Sequence[RanksClient]) -> list[ForwardOutput]:
    """Each client's answer, once all ranks have answered.

    They are read as they come: the others would wait for ever on one that has failed.
    """
    outputs: dict[WorkerClient, ForwardOutput] = {}
    while waiting := [rank for client in clients for rank in client.ranks if rank not in outputs]:
        if len(waiting) > 1:
            ready = dict(zmq.zmq_poll([(rank.socket, zmq.POLLIN) for rank in waiting]))
            waiting = [rank for rank in waiting if rank.socket in ready]
        outputs |= {rank: rank.receive() for rank in waiting}
    return [_agreed(*(outputs[rank] for rank in client.ranks)) for client in clients]


def _agreed(first: ForwardOutput, *others: ForwardOutput) -> ForwardOutput:
    for index, other in enumerate(others, 1):
        if other.batch_id != first.batch_id:
            # A connection that was reset and made again may have dropped one.
            raise WorkerError("the ranks answered different batches")
        if not np.array_equal(np.asarray(other.tokens), np.asarray(first.tokens)):
            # Each goes on from its own, so the text would turn to nonsense.
            raise WorkerError(f"tensor ranks 0 and {index} sampled different tokens")
    return first


def _expect(kind: type[Answer], reply: Reply) -> Answer:
    if isinstance(reply, BatchFailure):
        raise WorkerError(reply.reason)
    assert isinstance(reply, kind)
    return reply
