"""Strategies derived from the schema, so that a new field is tested as soon as it exists."""

import dataclasses
import types
import typing

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from onward_protocol import control, requests
from onward_protocol.arrays import Indexing
from onward_protocol.forward import PENDING, AttentionInput, BatchMeta, BlockCopy, ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import NO_LOGPROBS, SAMPLE, Sampling

seeded = settings(derandomize=True, deadline=None, max_examples=60)

LIMITS = WorkerInfo(
    vocab_size=100,
    max_model_len=32,
    block_size=4,
    num_blocks=40,
    resident_blocks=0,
    max_num_seqs=4,
    max_num_batched_tokens=48,
    max_logit_rows=40,
)
CHANNELS = [
    control.TO_WORKER,
    control.FROM_WORKER,
    requests.TO_SCHEDULER,
    requests.FROM_SCHEDULER,
]


def kinds_of(codec):
    (union,) = typing.get_args(codec.__orig_class__)
    return typing.get_args(union)


def instances(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated and isinstance(arguments[1], Indexing):
        return instances(arguments[0])
    if origin is typing.Annotated:
        _, dtype, rank, *_ = arguments
        shapes = npst.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=20)
        return npst.arrays(dtype, shapes)
    if origin in (typing.Union, types.UnionType):
        return st.one_of(*map(instances, arguments))
    if origin is tuple:
        return st.lists(instances(arguments[0]), max_size=3).map(tuple)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        return st.builds(kind, **{name: instances(hint) for name, hint in hints.items()})
    return st.integers(-(2**63), 2**63 - 1) if kind is int else st.from_type(kind)


def leaves(value):
    if dataclasses.is_dataclass(value):
        yield type(value)
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name))
    elif isinstance(value, tuple):
        yield len(value)
        for item in value:
            yield from leaves(item)
    else:
        yield value


def contents(message):
    """Equal for two messages only if their types and bits are, NaNs included."""
    return [
        (leaf.dtype, leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else repr(leaf)
        for leaf in leaves(message)
    ]


def ints(values):
    return np.array(values, np.int32)


def mixed_batch():
    """A prompt's second chunk beside a decoding sequence, with every group present."""
    attention = AttentionInput(ints([3, 1]), ints([3, 7]), ints([[5, 2], [7, 3]]))
    sampling = Sampling(
        targets=ints([13, SAMPLE, SAMPLE]),
        slots=ints([2, 0]),
        temperature=np.array([0, 0.5], np.float32),
        top_k=ints([0, 5]),
        top_p=np.array([1, 0.5], np.float32),
        min_p=np.array([0, 0.25], np.float32),
        seed=np.array([-(2**63), 2**63 - 1]),
        num_logprobs=ints([NO_LOGPROBS, 20]),
    )
    return ForwardInput(
        token_ids=ints([11, 12, 13, PENDING]),
        positions=ints([3, 4, 5, 7]),
        logit_rows=ints([2, 1]),
        meta=BatchMeta.describe(7, attention),
        attention=attention,
        sampling=sampling,
        block_copy=BlockCopy(ints([9, 9]), ints([5, 10])),
    )


def altered(group, path, value):
    """A copy with the field at a dotted path replaced. A list takes the old array's type."""
    name, _, rest = path.partition(".")
    old = getattr(group, name)
    if rest:
        value = altered(old, rest, value)
    elif isinstance(value, list):
        value = np.array(value, old.dtype)
    return dataclasses.replace(group, **{name: value})


prompt_batches = st.builds(
    ForwardInput.from_prompts,
    st.lists(st.lists(st.integers(0, LIMITS.vocab_size - 1), max_size=9), max_size=4),
    st.just(LIMITS.block_size),
    all_positions=st.booleans(),
)
