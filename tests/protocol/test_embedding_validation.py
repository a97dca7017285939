import dataclasses

import numpy as np
import pytest

from onward_protocol.embedding import EmbeddingInput, InputEmbeddings, StateCopy, States
from onward_protocol.errors import ProtocolError
from onward_protocol.experts import ExpertInput
from onward_protocol.forward import validate
from onward_protocol.multimodal import ImageItem, Multimodal
from tests.protocol.messages import LIMITS, altered, ints, mixed_batch

ABLE = dataclasses.replace(LIMITS, hidden_size=2, takes_images=True, has_experts=True, num_states=7)


def images(shape=(4, 4, 3), sequence=0, offset=2, length=2):
    return Multimodal((ImageItem(-1, np.zeros(shape, np.uint8), sequence, offset, length),))


def full_batch():
    inputs = InputEmbeddings(ints([2]), np.zeros((1, 2), np.float32))
    copies = StateCopy(ints([5]), ints([3])), StateCopy(ints([1]), ints([6]))
    return dataclasses.replace(
        mixed_batch(),
        embedding=EmbeddingInput(
            inputs, States(ints([3, 1]), *copies), ints([9, -1]), ints([0, 4])
        ),
        multimodal=images(),
        experts=ExpertInput(collect_load=True),
        position_offsets=ints([[-3, 0, 1]] * 4),
    )


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("embedding.inputs.token_indices", [4], "token_indices holds 4"),
        ("embedding.inputs.rows", [[0, 0, 0]], r"shape \(1, 3\)"),
        ("embedding.states.ids", [0, 1], "states.ids holds 0"),
        ("embedding.states.ids", [1, 1], "twice"),
        ("embedding.states.saves.destinations", [7], "copied state holds 7"),
        ("embedding.states.restores.destinations", [1, 2], "copied state has 2 entries"),
        ("embedding.next_tokens", [100, 0], "next_tokens holds 100"),
        ("embedding.second_texts", [0], "second_texts has 1 entries"),
        ("multimodal", images(shape=(4, 4, 4)), "shape"),
        ("multimodal", images(sequence=2), "sequence 2"),
        ("multimodal", images(offset=1), "none of its tokens"),
        ("multimodal", images(offset=6), "none of its tokens"),
        ("position_offsets", [[-4, 0, 0]] * 4, "rotary position holds -1"),
        ("position_offsets", [[0, 0]] * 4, "three columns"),
    ],
)
def test_an_inconsistent_field_is_named(path, value, reason):
    with pytest.raises(ProtocolError, match=reason):
        validate(altered(full_batch(), path, value), ABLE)


@pytest.mark.parametrize("ability", ["hidden_size", "takes_images", "has_experts", "num_states"])
def test_a_group_needs_a_model_that_reads_it(ability):
    validate(full_batch(), ABLE)
    with pytest.raises(ProtocolError):
        validate(full_batch(), dataclasses.replace(ABLE, **{ability: 0}))
