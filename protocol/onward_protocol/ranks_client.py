"""The sending end of the channels to all the tensor ranks of one model."""

from collections.abc import Sequence
from contextlib import closing

import zmq

from onward_protocol.client import WorkerClient
from onward_protocol.control import TO_WORKER, Transport
from onward_protocol.errors import WorkerError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.ring import Ring


class RanksClient:
    """Every rank gets every batch. Those on this host read it from the same slot.

    At most `ring.SLOTS` batches may be in flight.
    """

    def __init__(self, addresses: Sequence[str], transport: Transport) -> None:
        with closing(Ring()) as ring:
            self._ranks = [
                WorkerClient(
                    address, transport if address.startswith("ipc://") else None, None, ring
                )
                for address in addresses
            ]
        self.info = self._ranks[0].info
        self.sockets = [rank.socket for rank in self._ranks]

    def send(self, batch: ForwardInput) -> None:
        encoded = TO_WORKER.encode(batch)
        for rank in self._ranks:
            rank.send_encoded(*encoded)

    def receive(self) -> ForwardOutput:
        """The first rank's answer, once all have answered. Any may be the one that fails."""
        outputs: dict[int, ForwardOutput] = {}
        while len(outputs) < len(self._ranks):
            waiting = [index for index in range(len(self._ranks)) if index not in outputs]
            if len(waiting) > 1:
                ready = dict(zmq.zmq_poll([(self.sockets[i], zmq.POLLIN) for i in waiting]))
                waiting = [index for index in waiting if self.sockets[index] in ready]
            outputs |= {index: self._ranks[index].receive() for index in waiting}
        if len({output.batch_id for output in outputs.values()}) > 1:
            # A connection that was reset and made again may have dropped one.
            raise WorkerError("the ranks answered different batches")
        return outputs[0]
