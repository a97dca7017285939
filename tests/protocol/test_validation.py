import dataclasses

import numpy as np
import pytest
from hypothesis import given

from onward_protocol.errors import ProtocolError
from onward_protocol.forward import AttentionInput, BatchMeta, ForwardInput, ForwardType, validate
from onward_protocol.guidance import Guidance, GuideStart, LogitsProcessors
from onward_protocol.selection import Selection
from tests.protocol.messages import (
    LIMITS,
    altered,
    instances,
    ints,
    mixed_batch,
    prompt_batches,
    seeded,
)


def guided(sequence=0, prefix=(1, 2, 3), **fields):
    return Guidance(ints([0]), (GuideStart(sequence, LogitsProcessors(3, **fields), ints(prefix)),))


FAULTS = [
    ("token_ids", [11, 12, 100, 1], "token_ids holds 100"),
    ("token_ids", [11, 12, 13, -2], "token_ids holds -2"),
    ("token_ids", [11, -1, 13, 1], "pending"),
    ("token_ids", [11, 12, 13], "token_ids has 3 entries"),
    ("sampling", None, "token_ids holds -1"),
    ("positions", [3, 4, 5, 32], "positions holds 32"),
    ("logit_rows", [1, 2], "logit_rows exceeds"),
    ("logit_rows", [-1, 1], "logit_rows holds -1"),
    ("meta.num_sequences", 1, "query_lens has 2 entries"),
    ("meta.max_kv_len", 7, "meta disagrees"),
    ("meta.forward_type", ForwardType.DECODE, "meta disagrees"),
    ("attention.query_lens", [5, -1], "query_lens holds -1"),
    ("attention.cached_lens", [3, 2**31 - 1], "cached_lens holds"),
    ("attention.block_tables", [[5, 2], [7, 40]], "block_tables holds 40"),
    ("attention.block_tables", [[5, -2], [7, 3]], "block_tables holds -2"),
    ("attention.block_tables", [[5, 2], [7, 0]], "padding block"),
    ("attention.block_tables", [[5], [7]], "too narrow"),
    ("attention.block_tables", [[5] * 33] * 2, "33 block_tables columns"),
    ("attention.block_tables", [[5, 2]], "block_tables has 1 entries"),
    ("sampling.targets", [13, 100, -1], "targets holds 100"),
    ("sampling.targets", [-1, -1, -1], "last row"),
    ("sampling.targets", [-1, -1], "targets has 2 entries"),
    ("sampling.slots", [0, 4], "slots holds 4"),
    ("sampling.slots", [1, 1], "twice"),
    ("sampling.temperature", [1, np.nan], "temperature holds nan"),
    ("sampling.temperature", [np.inf, 1], "temperature holds inf"),
    ("sampling.top_k", [0, -1], "top_k holds -1"),
    ("sampling.top_p", [1, 1.5], "top_p holds 1.5"),
    ("sampling.min_p", [-1, 0], "min_p holds -1"),
    ("sampling.seed", [1], "seed has 1 entries"),
    ("sampling.num_logprobs", [0, 21], "num_logprobs holds 21"),
    ("block_copy.sources", [0, 9], "sources holds 0"),
    ("block_copy.destinations", [5, 40], "destinations holds 40"),
    ("block_copy.destinations", [5, 5], "repeats"),
    ("block_copy.destinations", [5, 9], "overlaps"),
    ("guidance", Guidance(ints([1, 0])), "must rise"),
    ("guidance", Guidance(ints([2])), "guidance.sequences holds 2"),
    ("guidance", guided(sequence=2), "starts sequence 2"),
    ("guidance", guided(prefix=[1, 2]), "prefix_ids has 2 entries"),
    ("guidance", guided(min_tokens=-1), "min_tokens is -1"),
    ("guidance", guided(presence_penalty=np.nan), "presence_penalty is nan"),
    ("guidance", guided(repetition_penalty=0.0), "repetition_penalty is 0"),
    ("guidance", guided(stop_tokens=ints([100])), "stop_tokens holds 100"),
    ("guidance", guided(bias_tokens=ints([1])), "biases has 0 entries"),
    ("selection", Selection(ints([0] * 3), ints([[]] * 3)), "logits-only"),
]
TIGHTEST = {"max_model_len": 8, "max_num_batched_tokens": 4, "max_logit_rows": 3, "num_blocks": 11}


@pytest.mark.parametrize(("path", "value", "reason"), FAULTS)
def test_an_inconsistent_field_is_named(path, value, reason):
    with pytest.raises(ProtocolError, match=reason):
        validate(altered(mixed_batch(), path, value), LIMITS)


@pytest.mark.parametrize(("name", "limit"), TIGHTEST.items())
def test_a_limit_may_be_reached_but_not_passed(name, limit):
    validate(mixed_batch(), dataclasses.replace(LIMITS, **{name: limit}))
    with pytest.raises(ProtocolError):
        validate(mixed_batch(), dataclasses.replace(LIMITS, **{name: limit - 1}))


@seeded
@given(prompt_batches)
def test_batches_made_from_prompts_are_valid(batch):
    validate(batch, LIMITS)
    assert len(batch.token_ids) == batch.attention.query_lens.sum()


@seeded
@given(instances(ForwardInput))
def test_arbitrary_batches_are_refused_cleanly(batch):
    try:
        validate(batch, LIMITS)
    except ProtocolError:
        return
    assert batch.meta == BatchMeta.describe(batch.meta.batch_id, batch.attention)


@pytest.mark.parametrize(
    ("query_lens", "cached_lens", "kind"),
    [
        ([], [], ForwardType.EMPTY),
        ([0], [4], ForwardType.EMPTY),
        ([3, 1], [0, 0], ForwardType.PREFILL),
        ([3, 2], [4, 0], ForwardType.CHUNKED_PREFILL),
        ([1, 0, 1], [4, 0, 9], ForwardType.DECODE),
        ([3, 1], [3, 7], ForwardType.MIXED),
    ],
)
def test_forward_type_follows_the_lengths(query_lens, cached_lens, kind):
    attention = AttentionInput(ints(query_lens), ints(cached_lens), ints([[]]))
    assert BatchMeta.describe(0, attention).forward_type == kind
