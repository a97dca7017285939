"""`ForwardInput.take` against plain Python loops, and with groups that it has never seen."""

from dataclasses import dataclass, fields, make_dataclass, replace
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward_protocol.arrays import (
    F32,
    I32,
    Action,
    BatchIndex,
    I32Matrix,
    OnArrival,
    Padding,
    PerBatch,
    PerRow,
    PerSequence,
    PerToken,
    SequenceList,
    take_plan,
)
from onward_protocol.codec import Codec
from onward_protocol.embedding import PADDING_STATE, EmbeddingInput, States
from onward_protocol.forward import AttentionInput, BatchMeta, ForwardInput, validate
from onward_protocol.sampling import NO_LOGPROBS, SETTINGS
from tests.protocol.messages import LIMITS, contents, ints, mixed_batch, prompt_batches, seeded


@dataclass(frozen=True, slots=True)
class NewGroup:
    by_token: PerToken[I32Matrix]
    by_sequence: Annotated[PerSequence[F32], Padding(-1)]
    by_row: PerRow[I32]
    listed: SequenceList[I32]
    setting: PerBatch[str]
    action: Action[int] = 0
    once: OnArrival[int] = 0


@dataclass(frozen=True, slots=True)
class ExtendedInput(ForwardInput):
    new: NewGroup | None = None


def extended(batch, listed):
    """Each entry of the new group is its own index, and so shows where it was taken from."""
    group = NewGroup(
        by_token=np.arange(len(batch.token_ids), dtype=np.int32)[:, None].repeat(2, 1),
        by_sequence=np.arange(batch.meta.num_sequences, dtype=np.float32),
        by_row=np.arange(batch.logit_rows.sum(), dtype=np.int32),
        listed=ints(sorted(listed)),
        setting="kept",
        action=1,
        once=1,
    )
    return ExtendedInput(*(getattr(batch, field.name) for field in fields(batch)), group)


def whole(batch, sequences):
    """The index of all the tokens and rows of these sequences."""

    def spread(counts):
        ends = counts.cumsum()
        return ints([i for s in sequences for i in range(ends[s] - counts[s], ends[s])])

    return BatchIndex(ints(sequences), spread(batch.attention.query_lens), spread(batch.logit_rows))


def some_of(count, **options):
    return st.lists(st.integers(0, count - 1), max_size=4, **options) if count else st.just([])


@seeded
@given(batch=prompt_batches, data=st.data())
def test_whole_sequences_in_any_order_make_a_valid_batch(batch, data):
    chosen = data.draw(some_of(batch.meta.num_sequences, unique=True))
    taken = batch.take(whole(batch, chosen))
    validate(taken, replace(LIMITS, num_states=5))
    lens = batch.attention.query_lens
    prompts = np.split(batch.token_ids, lens.cumsum())
    assert taken.token_ids.tolist() == [token for s in chosen for token in prompts[s]]
    assert taken.positions.tolist() == [position for s in chosen for position in range(lens[s])]
    assert taken.logit_rows.tolist() == [batch.logit_rows[s] for s in chosen]
    tables = batch.attention.block_tables.tolist()
    assert taken.attention.block_tables.tolist() == [tables[s] for s in chosen]
    assert taken.states.ids.tolist() == [s + 1 for s in chosen]


@seeded
@given(batch=prompt_batches, is_draft=st.booleans(), data=st.data())
def test_a_new_group_is_carried_with_no_other_change(batch, is_draft, data):
    count = batch.meta.num_sequences
    listed, chosen = data.draw(some_of(count, unique=True)), data.draw(some_of(count))
    index = whole(batch, chosen)._replace(is_draft=is_draft)
    taken = extended(batch, listed).take(index)
    assert taken.new.by_token.tolist() == [[token, token] for token in index.tokens]
    assert taken.new.by_sequence.tolist() == chosen
    assert taken.new.by_row.tolist() == index.rows.tolist()
    assert taken.new.listed.tolist() == [new for new, old in enumerate(chosen) if old in listed]
    assert (taken.new.setting, taken.new.action, taken.new.once) == ("kept", not is_draft, 0)
    codec = Codec(ExtendedInput)
    assert contents(codec.decode(*codec.to_frames(taken))) == contents(taken)


def test_padding_is_a_one_token_sequence_that_asks_for_nothing():
    batch = extended(mixed_batch(), listed=[1])
    before = contents(batch)
    taken = batch.take(BatchIndex(ints([1, 1]), ints([3, 3]), ints([2, 2]), padding=1))
    attention = AttentionInput(ints([1, 1]), ints([7, 0]), ints([[7, 3], [0, 0]]))
    assert contents(taken.attention) == contents(attention)
    assert taken.meta == BatchMeta.describe(batch.meta.batch_id, attention)
    assert (taken.token_ids[1], taken.positions[1], taken.logit_rows[1]) == (0, 0, 1)
    idle = dict.fromkeys(SETTINGS, 0) | {"targets": 0, "top_p": 1, "num_logprobs": NO_LOGPROBS}
    assert {name: getattr(taken.sampling, name)[1] for name in idle} == idle
    assert taken.states.ids.tolist() == [2, PADDING_STATE]
    assert (taken.new.by_sequence.tolist(), taken.new.listed.tolist()) == ([1, -1], [0])
    assert contents(batch) == before


@pytest.mark.parametrize(("states", "taken_id"), [(None, 2), (States(ints([8, 9])), 9)])
def test_a_sequence_keeps_its_recurrent_state(states, taken_id):
    group = EmbeddingInput(states=states, next_tokens=ints([14, 15]))
    batch = replace(mixed_batch(), embedding=group)
    taken = batch.take(whole(batch, [1]))
    assert (taken.states.ids.tolist(), taken.embedding.next_tokens.tolist()) == ([taken_id], [15])


def test_keywords_replace_fields_at_any_depth_and_must_name_one():
    batch = mixed_batch()
    index = whole(batch, [1])
    taken = batch.take(index, cached_lens=ints([2]), slots=ints([3]), block_copy=None)
    assert (taken.meta.max_kv_len, taken.sampling.slots.tolist()) == (3, [3])
    assert taken.block_copy is None
    with pytest.raises(TypeError, match=r"no field cached_len$"):
        batch.take(index, cached_len=ints([2]))


@pytest.mark.parametrize(
    ("hint", "fault"),
    [
        (I32, "must say what it is indexed by"),
        (I32 | None, "must say what it is indexed by"),
        (int, "must say what it is indexed by"),
        (tuple[NewGroup, ...], "must say what it is indexed by"),
        (Action[I32], "needs a default"),
    ],
)
def test_a_field_must_be_declared(hint, fault):
    group = make_dataclass("Group", [("field", hint)])
    with pytest.raises(TypeError, match=rf"Group\.field {fault}"):
        take_plan(make_dataclass("Input", [("group", group | None)]))
