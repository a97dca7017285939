"""The answers of several ranks become one for each data rank."""

from unittest.mock import Mock

import numpy as np
import pytest

from onward_protocol.errors import WorkerError
from onward_protocol.forward import ForwardOutput
from onward_protocol.transport.client import receive_all


def answering(*tokens):
    outputs = [ForwardOutput(0, tokens=own and np.array(own, np.int32)) for own in tokens]
    return Mock(ranks=[Mock(receive=Mock(return_value=output)) for output in outputs])


def test_tensor_ranks_must_sample_the_same_tokens(monkeypatch):
    monkeypatch.setattr("zmq.zmq_poll", lambda sockets: sockets[-1:])
    first, second = receive_all([answering([1, 2], [1, 2]), answering(None, None)])
    assert (first.tokens.tolist(), second.tokens) == ([1, 2], None)
    with pytest.raises(WorkerError, match="ranks 0 and 2 sampled different tokens"):
        receive_all([answering([1, 2], [1, 2], [1, 3])])
