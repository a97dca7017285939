"""The sending end of the channels to all the tensor ranks of one model."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import zmq

from onward_protocol.control import TO_WORKER, Transport
from onward_protocol.errors import WorkerError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.transport.client import WorkerClient
from onward_protocol.transport.ring import Ring


class RanksClient:
    """Every rank gets every batch. Those on this host read it from the same slot.

    At most `ring.SLOTS` batches may be in flight.
    """

    def __init__(self, addresses: Sequence[str], transport: Transport) -> None:
        with closing(Ring()) as ring:
            self.ranks = [
                WorkerClient(
                    address, transport if address.startswith("ipc://") else None, None, ring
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
