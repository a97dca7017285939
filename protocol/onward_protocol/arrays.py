"""The types of message fields, which say enough for the code that handles them to be derived.

The codec reads an array's element type and rank. `ForwardInput.take` reads what indexes a field.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

U8 = Annotated[NDArray[np.uint8], np.uint8, 1]
I32 = Annotated[NDArray[np.int32], np.int32, 1]
I64 = Annotated[NDArray[np.int64], np.int64, 1]
F32 = Annotated[NDArray[np.float32], np.float32, 1]
I32Matrix = Annotated[NDArray[np.int32], np.int32, 2]
F32Matrix = Annotated[NDArray[np.float32], np.float32, 2]
U8Image = Annotated[NDArray[np.uint8], np.uint8, 3]
"""Height, width, and red, green and blue."""

ALIGNMENT = 64

Count = TypeVar("Count", int, NDArray[np.int32])


def ceil_div(count: Count, size: int) -> Count:
    """How many pieces of this size it takes."""
    return -(-count // size)


def aligned(size: int) -> int:
    """The next multiple of a cache line."""
    return (size + ALIGNMENT - 1) & -ALIGNMENT


class Indexing(Enum):
    TOKEN = auto()
    SEQUENCE = auto()
    ROW = auto()
    SEQUENCE_LIST = auto()
    BATCH = auto()
    ACTION = auto()
    ON_ARRIVAL = auto()


T = TypeVar("T")
PerToken = Annotated[T, Indexing.TOKEN]
PerSequence = Annotated[T, Indexing.SEQUENCE]
PerRow = Annotated[T, Indexing.ROW]
"""One entry for each row of logits."""
SequenceList = Annotated[T, Indexing.SEQUENCE_LIST]
"""The indices of some of the batch's sequences, in order."""
PerBatch = Annotated[T, Indexing.BATCH]
"""A setting, which holds for every batch taken from this one."""
Action = Annotated[T, Indexing.ACTION]
"""Something that a step does once, so a draft batch has the field's default instead."""
OnArrival = Annotated[T, Indexing.ON_ARRIVAL]
"""Read only from the batch as it was sent. Any taken from it has the field's default."""


class Padding(NamedTuple):
    """Annotates an array whose padding entries must hold this, and not 0."""

    value: float


class BatchIndex(NamedTuple):
    """For each sequence, token and logit row of a new batch, the one that it is taken from."""

    sequences: NDArray[np.integer]
    tokens: NDArray[np.integer]
    rows: NDArray[np.integer]
    padding: int = 0
    """So many entries at the end of all three become padding, whatever they name."""
    is_draft: bool = False
    """Whether the new batch runs in addition to the step, and not as the step."""


_TakeField = Callable[[Any, BatchIndex, dict[str, Any]], Any]


class TakePlan:
    """How to take from a group and those within it. Raises TypeError if a field does not say."""

    def __init__(self, kind: type) -> None:
        hints = typing.get_type_hints(kind, include_extras=True)
        self.names = set(hints)
        """Of its fields, at any depth."""
        self._kind = kind
        self._fields = [(f.name, self._plan(f, hints[f.name])) for f in dataclasses.fields(kind)]

    def take(self, group: Any, index: BatchIndex, given: dict[str, Any]) -> Any:
        """A field that is named in `given` has that value instead."""
        values = []
        for name, take in self._fields:
            if name in given:
                value = given[name]
            elif (value := getattr(group, name)) is not None:
                value = take(value, index, given)
            values.append(value)
        return self._kind(*values)

    def _plan(self, field: dataclasses.Field[Any], hint: Any) -> _TakeField:
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            self.names |= take_plan(hint).names
            return take_plan(hint).take
        notes = {type(note): note for note in getattr(hint, "__metadata__", ())}
        padding = notes.get(Padding, Padding(0)).value
        match notes.get(Indexing):
            case Indexing.SEQUENCE:
                return _gather("sequences", padding)
            case Indexing.TOKEN:
                return _gather("tokens", padding)
            case Indexing.ROW:
                return _gather("rows", padding)
            case Indexing.SEQUENCE_LIST:
                return _renumber
            case Indexing.BATCH:
                return lambda value, _index, _given: value
            case Indexing.ACTION:
                default = self._default(field)
                return lambda value, index, _given: default if index.is_draft else value
            case Indexing.ON_ARRIVAL:
                default = self._default(field)
                return lambda _value, _index, _given: default
        raise TypeError(f"{self._kind.__name__}.{field.name} must say what it is indexed by")

    def _default(self, field: dataclasses.Field[Any]) -> Any:
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        if field.default is dataclasses.MISSING:
            raise TypeError(f"{self._kind.__name__}.{field.name} needs a default")
        return field.default


take_plan: Callable[[type], TakePlan] = functools.cache(TakePlan)


def _gather(axis: str, padding: float) -> _TakeField:
    position = BatchIndex._fields.index(axis)

    def take(values: Any, index: BatchIndex, _given: dict[str, Any]) -> Any:
        taken = values.take(index[position], 0)
        if index.padding:
            taken[-index.padding :] = padding
        return taken

    return take


def _renumber(listed: I32, index: BatchIndex, _given: dict[str, Any]) -> I32:
    """Every new sequence that is taken from a listed one."""
    if not len(listed):
        return listed
    sources = index.sequences[: len(index.sequences) - index.padding]
    is_listed = listed.take(listed.searchsorted(sources), mode="clip") == sources
    return np.asarray(is_listed.nonzero()[0], np.int32)
