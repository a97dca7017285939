"""The receiving end of a worker's channel. Only valid batches get past it."""

import os
import socket
from collections import OrderedDict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import zmq

from onward_protocol.codec import MAX_FRAME_BYTES, Buffer
from onward_protocol.control import FROM_WORKER, TO_WORKER, BatchFailure, Hello
from onward_protocol.errors import OnwardError, ProtocolError
from onward_protocol.forward import ForwardInput, ForwardOutput, validate
from onward_protocol.limits import WorkerInfo
from onward_protocol.transport import curve, ring
from onward_protocol.transport.socket_paths import short_address, short_path

MAX_HEADER_BYTES = 64 << 10
_MAX_CLIENTS = 1 << 16
_RESTARTED = "the worker may have restarted, so connect again"
_CURVE_BYTES = 33
"""What encryption adds to a frame."""


class Delivery(NamedTuple):
    """A message that is owed one answer. Its arrays are views, valid until that answer."""

    client: bytes
    message: ForwardInput | WorkerInfo | BatchFailure
    """A valid batch to run, or else the answer itself."""


class WorkerEndpoint:
    def __init__(self, address: str) -> None:
        # An abstract socket (ipc://@name) has no owner-only permissions.
        if not address.startswith(("ipc://", "tcp://")) or address.startswith(
            ("ipc://@", "ipc://*")
        ):
            raise OnwardError(f"cannot bind {address}: use ipc://PATH or tcp://HOST:PORT")
        keys = curve.find_keys(address, listens=True)
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES + _CURVE_BYTES)
        curve.secure(self._socket, keys, listens=True)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._handovers: dict[int, tuple[socket.socket, bytes]] = {}
        self._rings: dict[bytes, list[memoryview]] = {}
        self._greeted = OrderedDict[bytes, None]()
        """The clients that have said hello to this process, least recently heard first."""
        self._files: list[Path] = []
        self._held = ExitStack()
        previous_mask = os.umask(0o177)  # Socket files are for their owner alone.
        try:
            if address.startswith("ipc://"):
                self._listen_for_rings(address)
            self._socket.bind(short_address(address, self._held))
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise OnwardError(f"cannot bind {address}: {error}") from error
        finally:
            os.umask(previous_mask)

    def receive(
        self, limits: WorkerInfo, *, wait: bool = True, timeout_ms: int | None = None
    ) -> Delivery | None:
        """The next message. Without `wait`, or after `timeout_ms`, None if there is none yet."""
        while ready := dict(self._poller.poll(timeout_ms if wait else 0)):
            has_message = ready.pop(self._socket, None)
            if has_message and self._rings:
                # A slot that was announced before this message was sent must come before it.
                ready = dict(self._poller.poll(0))
                has_message = ready.pop(self._socket, None)
            for descriptor in ready:
                if announced := self._read_handover(descriptor):
                    client, notice = announced
                    return Delivery(client, self._open(client, [notice], limits))
            if has_message:
                client, *frames = self._socket.recv_multipart()
                return Delivery(client, self._open(client, frames, limits))
        return None

    def answer(self, client: bytes, reply: WorkerInfo | ForwardOutput | BatchFailure) -> None:
        header, payload = FROM_WORKER.to_frames(reply)
        self._socket.send(client, zmq.SNDMORE)
        self._socket.send(header, zmq.SNDMORE)
        self._socket.send(payload, copy=False)

    def close(self) -> None:
        self._socket.close()
        self._listener.close()
        for connection, _ in self._handovers.values():
            connection.close()
        for file in self._files:
            file.unlink(missing_ok=True)
        self._held.close()

    def _open(
        self, client: bytes, frames: list[bytes], limits: WorkerInfo
    ) -> ForwardInput | WorkerInfo | BatchFailure:
        batch_id = None
        try:
            message = TO_WORKER.decode(*self._locate(client, frames))
            if isinstance(message, Hello):
                self._greeted[client] = None
                if len(self._greeted) > _MAX_CLIENTS:
                    self._greeted.popitem(last=False)
                return limits
            batch_id = message.meta.batch_id
            # ZeroMQ reconnects unasked, though the cache and the batches in flight are lost.
            if client not in self._greeted:
                raise ProtocolError(f"the client is unknown; {_RESTARTED}")
            self._greeted.move_to_end(client)
            validate(message, limits)
        except ProtocolError as error:
            return BatchFailure(batch_id, str(error))
        return message

    def _locate(self, client: bytes, frames: list[bytes]) -> tuple[Buffer, Buffer]:
        """Two frames are a header and its payload. One is a slot number and then a header."""
        if len(frames[0]) > MAX_HEADER_BYTES:
            raise ProtocolError(f"message header is longer than {MAX_HEADER_BYTES} bytes")
        if len(frames) == 2:
            return frames[0], bytearray(frames[1])  # Writable, as a slot is.
        slots = self._rings.get(client, [])
        if len(frames) == 1 and frames[0] and frames[0][0] < len(slots):
            return frames[0][1:], slots[frames[0][0]]
        raise ProtocolError(
            f"message has neither a payload frame nor a shared-memory slot; {_RESTARTED}"
        )

    def _listen_for_rings(self, address: str) -> None:
        files = [Path(address.removeprefix("ipc://")), Path(ring.handover_path(address))]
        # ZeroMQ would silently replace whatever is at the path.
        for file, kind in zip(files, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), strict=True):
            with socket.socket(socket.AF_UNIX, kind) as probe, ExitStack() as held:
                path = short_path(str(file), held)
                if file.exists() and (not file.is_socket() or probe.connect_ex(path) == 0):
                    raise OSError(f"{file} is in use")
        self._files = files
        files[1].unlink(missing_ok=True)
        self._listener.bind(short_path(str(files[1]), self._held))
        self._listener.listen()
        self._poller.register(self._listener.fileno(), zmq.POLLIN)

    def _read_handover(self, descriptor: int) -> tuple[bytes, bytes] | None:
        """A connection brings one ring and then announces its slots. Its end unmaps the ring."""
        if descriptor == self._listener.fileno():
            connection, _ = self._listener.accept()
            self._handovers[connection.fileno()] = (connection, b"")
            self._poller.register(connection.fileno(), zmq.POLLIN)
            return None
        connection, client = self._handovers[descriptor]
        with suppress(ConnectionError):
            if client and (notice := connection.recv(MAX_HEADER_BYTES + 1)):
                return client, notice
        self._take_ring(descriptor)
        return None

    def _take_ring(self, descriptor: int) -> None:
        """Or, if the connection has none to give, close it."""
        connection, client = self._handovers.pop(descriptor)
        had_ring = self._rings.pop(client, None)
        received: list[int] = []
        try:
            if not had_ring:
                client, received, *_ = socket.recv_fds(connection, 255, 1)
            if not received:
                raise ConnectionResetError
            slots = ring.map_ring(received[0])
            connection.sendall(b"\1")
            self._rings[client] = slots
            self._handovers[descriptor] = (connection, client)
        except (OSError, ProtocolError):
            self._poller.unregister(descriptor)
            connection.close()
        finally:
            for memory in received:
                os.close(memory)
