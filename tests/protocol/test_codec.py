import dataclasses
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onward_protocol.arrays import ALIGNMENT, I32, U8, F32Matrix
from onward_protocol.codec import Codec, adopt
from onward_protocol.control import TO_WORKER, WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput, ForwardOutput, validate
from onward_protocol.requests import SchedulerConfig
from tests.protocol.messages import (
    CHANNELS,
    LIMITS,
    altered,
    contents,
    instances,
    kinds_of,
    leaves,
    mixed_batch,
    seeded,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Image:
    name: str
    pixels: F32Matrix
    mask: U8 | None


@dataclasses.dataclass(frozen=True, slots=True)
class InputWithNewGroup(ForwardInput):
    images: tuple[Image, ...] | None = None


MESSAGES = [(codec, kind) for codec in CHANNELS for kind in kinds_of(codec)]
MESSAGES += [(Codec(kind), kind) for kind in (WorkerConfig, SchedulerConfig, InputWithNewGroup)]
OUTPUTS = Codec(ForwardOutput)


def arrays_of(message):
    return [leaf for leaf in leaves(message) if isinstance(leaf, np.ndarray)]


def start_in(payload, array):
    return array.ctypes.data - np.frombuffer(payload, np.uint8).ctypes.data


def assert_inside(payload, message):
    for array in arrays_of(message):
        assert not array.size or 0 <= start_in(payload, array) <= len(payload) - array.nbytes


@pytest.mark.parametrize(("codec", "kind"), MESSAGES, ids=[kind.__name__ for _, kind in MESSAGES])
@seeded
@given(data=st.data())
def test_every_message_round_trips_as_aligned_views(codec, kind, data):
    message = data.draw(instances(kind))
    header, payload = codec.to_frames(message)
    decoded = codec.decode(header, payload)
    assert contents(decoded) == contents(message)
    assert_inside(payload, decoded)
    for array in arrays_of(decoded):
        assert not array.size or start_in(payload, array) % ALIGNMENT == 0


@pytest.mark.parametrize("kind", [bytes, bytearray])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_received_frame_is_copied_only_if_its_arrays_need_it(kind, offset):
    header, payload = OUTPUTS.to_frames(ForwardOutput(0, np.eye(3, dtype=np.float32)))
    frame = memoryview(kind(bytes(offset) + payload))[offset:]
    logits = OUTPUTS.decode(header, adopt(frame)).logits
    assert logits.tolist() == np.eye(3).tolist()
    assert logits.flags.aligned
    assert logits.flags.writeable
    assert np.shares_memory(logits, frame) == (kind is bytearray and not offset)


def test_strided_arrays_travel_by_value():
    logits = np.arange(24, dtype=np.float32).reshape(4, 6).T[::-2]
    decoded = OUTPUTS.decode(*OUTPUTS.to_frames(ForwardOutput(0, logits)))
    assert decoded.logits.tolist() == logits.tolist()


@pytest.mark.parametrize("wrong", [(1, 2), np.zeros(2, np.int64), np.zeros((1, 2), np.int32)])
def test_sender_is_told_of_a_wrong_array_type(wrong):
    with pytest.raises(ProtocolError, match="token_ids must be a 1-dimensional int32"):
        TO_WORKER.encode(altered(mixed_batch(), "token_ids", wrong))


@pytest.mark.parametrize("fields", [[("b", I32)], [("a", U8)], [("a", I32), ("b", int)]])
def test_any_change_of_schema_is_a_version_mismatch(fields):
    old = dataclasses.make_dataclass("Message", [("a", I32)])
    new = dataclasses.make_dataclass("Message", fields)
    with pytest.raises(ProtocolError, match="protocol version"):
        Codec(new).decode(*Codec(old).to_frames(old(np.zeros(1, np.int32))))


def test_every_truncation_is_refused():
    batch = mixed_batch()
    header, payload = TO_WORKER.to_frames(batch)
    for size in range(len(header)):
        with pytest.raises(ProtocolError, match="malformed"):
            TO_WORKER.decode(header[:size], payload)
    for size in range(len(payload) - ALIGNMENT + batch.block_copy.destinations.nbytes):
        with pytest.raises(ProtocolError, match="truncated"):
            TO_WORKER.decode(header, payload[:size])


extremes = st.sampled_from([0, 1, 4, -1, -4, 2**31, 2**32, 2**61, 2**62, 2**63 - 4, 2**64 - 4])
junk = st.recursive(
    extremes
    | st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda items: st.lists(items, max_size=4) | st.dictionaries(st.text(max_size=2), items),
    max_leaves=5,
)


@settings(seeded, max_examples=400)
@given(place=st.lists(extremes, min_size=3, max_size=3), size=st.sampled_from([0, 4, 64]))
@example(place=[2**63 - 4, 1, 1], size=64)
@example(place=[0, 2**62, 4], size=0)
@example(place=[0, 1, 1], size=0)
def test_no_offset_or_shape_reaches_outside_the_payload(place, size):
    header = msgpack.packb([OUTPUTS.version, "ForwardOutput", [0, place, None, None]])
    payload = bytearray(size)
    with suppress(ProtocolError):
        assert_inside(payload, OUTPUTS.decode(header, payload))


@settings(seeded, max_examples=500)
@given(data=st.data(), value=junk)
def test_junk_anywhere_in_a_header_is_refused_or_harmless(data, value):
    header, payload = TO_WORKER.to_frames(mixed_batch())
    lists = [tree := msgpack.unpackb(header)]
    for items in lists:
        lists += [item for item in items if isinstance(item, list)]
    items = data.draw(st.sampled_from(lists))
    items[data.draw(st.integers(0, len(items) - 1))] = value
    with suppress(ProtocolError):
        batch = TO_WORKER.decode(msgpack.packb(tree), payload)
        assert_inside(payload, batch)
        validate(batch, LIMITS)


def test_every_changed_header_byte_is_refused_or_harmless():
    header, payload = TO_WORKER.to_frames(mixed_batch())
    for index in range(len(header)):
        for byte in range(256):
            with suppress(ProtocolError):
                batch = TO_WORKER.decode(
                    header[:index] + bytes([byte]) + header[index + 1 :], payload
                )
                assert_inside(payload, batch)
                validate(batch, LIMITS)


@pytest.mark.parametrize("depth", [1000, 5000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(ProtocolError):
        TO_WORKER.decode(b"\x93" + b"\x91" * depth + b"\0\0\0", b"")
