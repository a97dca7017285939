"""The shared graph executor, on a plug-in whose graphs fail if a buffer is stale."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward_protocol import BlockCopy, OnwardError
from onward_protocol.forward import PENDING
from onward_protocol.sampling import SAMPLE
from onward_worker.kernels import ops
from tests.worker.batches import block_tables, ints, load, make_batch, sampled

OPTIONS = {"dtype": "float32", "max_num_seqs": 40, "max_num_batched_tokens": 64}
OPTIONS |= {"kv_cache_memory_bytes": 4_000_000, "max_model_len": 128}
SETTINGS = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "num_logprobs": 3}


def load_toy(model, **options):
    return load(model, device="toy", **OPTIONS | options)


def replays(toy):
    sizes = [entry[1] for entry in toy.log if entry[0] == "replay"]
    toy.log.clear()
    return sizes


def assert_same(output, expected):
    if expected.logits is not None:
        np.testing.assert_allclose(output.logits, expected.logits, atol=1e-4)
        return
    assert output.tokens.tolist() == expected.tokens.tolist()
    for field in dataclasses.fields(expected.logprobs):
        values = (getattr(each.logprobs, field.name) for each in (output, expected))
        np.testing.assert_allclose(*values, atol=1e-4)


def fill(runners, lens, tables):
    """Caches a different text for each sequence, and samples a token into its slot."""
    for slot, length in enumerate(lens):
        text = np.random.default_rng(slot).integers(512, size=length).tolist()
        for start in range(0, length, 64):
            chunk = make_batch([text[start : start + 64]], [start], tables[slot : slot + 1])
            for runner in runners:
                runner.run(sampled(chunk, slots=[slot]))


@pytest.fixture
def runners(toy, tiny_model):
    return load_toy(tiny_model), load_toy(tiny_model, enforce_eager=True)


def test_every_bucket_is_captured_at_the_start_largest_first_in_one_pool(toy, tiny_model):
    load_toy(tiny_model)
    sizes, pools = zip(*(entry[1:] for entry in toy.log if entry[0] == "capture"), strict=True)
    assert sizes == (64, 48, 32, 16, 8, 4, 2, 1)
    assert len(set(pools)) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 8, 16, 32]),
        ({"exact_graph_sizes": True}, [1, 5, 9, 17]),
        ({"enforce_eager": True}, []),
    ],
)
def test_a_decode_batch_replays_the_smallest_graph_that_fits(toy, tiny_model, options, expected):
    runner = load_toy(tiny_model, max_num_seqs=18, **options)
    toy.log.clear()
    for count in (1, 5, 9, 17):
        output = runner.run(
            sampled(make_batch([[7]] * count, [0] * count, block_tables([1] * count)))
        )
        assert len(output.tokens) == count
    assert replays(toy) == expected


def test_generation_through_padded_graphs_equals_eager(toy, runners):
    lens = np.array([1, 31, 32, 70, 5, 62, *range(2, 14)])
    tables = block_tables(lens + 12)
    fill(runners, lens, tables)
    toy.log.clear()
    rng = np.random.default_rng(0)
    for count in (18, 5, 17, 1, 3, 16, 2, 18):
        slots = rng.permutation(len(lens))[:count]
        batch = make_batch([[PENDING]] * count, lens[slots], tables[slots])
        batch = sampled(batch, slots, seed=slots, **SETTINGS)
        assert_same(*(runner.run(batch) for runner in runners))
        lens[slots] += 1
    assert replays(toy) == [32, 8, 32, 1, 4, 16, 2, 32]


def test_short_chunks_replay_as_decode_rows_and_sample_as_single_steps_do(toy, runners):
    graphs, eager = runners

    @settings(max_examples=12)
    @given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 5)), min_size=1, max_size=5))
    def check(sequences):
        cached, counts = (ints(column) for column in zip(*sequences, strict=True))
        tables, seeds = block_tables(cached + counts + 1), np.arange(len(cached))
        fill(runners, cached, tables)

        def step(runner, slot, offset):
            batch = make_batch([[PENDING]], [cached[slot] + offset], tables[slot : slot + 1])
            return runner.run(sampled(batch, [slot], seed=slot, **SETTINGS)).tokens.item()

        texts = [[step(eager, slot, i) for i in range(n + 1)] for slot, n in enumerate(counts)]
        chunks = make_batch([[PENDING, *text[:-2]] for text in texts], cached, tables)
        group = sampled(chunks, seed=seeds, **SETTINGS).sampling
        group = dataclasses.replace(group, targets=np.full(counts.sum(), SAMPLE, np.int32))
        for runner in runners:
            fill([runner], cached, tables)
            toy.log.clear()
            tokens = runner.run(dataclasses.replace(chunks, sampling=group)).tokens
            assert len(replays(toy)) == (runner is graphs)
            assert tokens.tolist() == [token for text in texts for token in text[:-1]]
            following = [step(runner, slot, n) for slot, n in enumerate(counts)]
            assert following == [text[-1] for text in texts]

    check()


def test_graphs_take_more_rows_than_there_are_sequences(toy, tiny_model):
    runners = [load_toy(tiny_model, max_num_seqs=4, enforce_eager=eager) for eager in (False, True)]
    tables = block_tables([128] * 4)
    fill(runners, [112] * 4, tables)
    toy.log.clear()
    batch = make_batch([range(start, start + 16) for start in range(4)], [112] * 4, tables)
    assert_same(*(runner.run(batch) for runner in runners))
    assert replays(toy) == [64]


def test_logits_and_block_copies_go_through_graphs(toy, runners):
    fill(runners, [20], ints([[1]]))
    batch = make_batch([[3], [4], [3]], [20] * 3, [[1], [2], [3]])
    batch = dataclasses.replace(batch, block_copy=BlockCopy(ints([1, 1]), ints([2, 3])))
    toy.log.clear()
    output, expected = (runner.run(batch) for runner in runners)
    assert replays(toy) == [4]
    assert_same(output, expected)
    np.testing.assert_allclose(output.logits[2], output.logits[0], atol=1e-4)


def test_batches_that_fit_no_graph_run_eagerly(toy, tiny_model):
    options = {"max_model_len": 1100, "max_num_seqs": 20}
    runners = [load_toy(tiny_model, enforce_eager=eager, **options) for eager in (False, True)]
    tables = block_tables([1100, 20])
    fill(runners, [1024, 3], tables)
    toy.log.clear()
    for batch in (
        make_batch([[1], [2]], [1024, 3], tables),  # Beyond portable attention's graph context.
        make_batch([[1], []], [3, 3], tables),
        make_batch([[1, 2], [3]], [3, 3], tables, logit_rows=[1, 1]),
        make_batch([[1] * 17], [3], tables[:1]),
        make_batch([], [], tables[:0]),
    ):
        assert_same(*(runner.run(batch) for runner in runners))
    assert replays(toy) == []


def test_a_launch_waits_only_for_the_copy_of_two_steps_before(toy, runners):
    runner, eager = runners
    batches = [make_batch([[token]], [0], [[1]]) for token in range(4)]
    toy.log.clear()
    launched = [runner.launch(batch) for batch in batches]
    first, second, *later = (entry[1] for entry in toy.log if entry[0] == "wait")
    assert first is not second
    assert later == [first, second]
    assert not any(step.is_done() for step in launched)
    for step, batch in zip(launched, batches, strict=True):
        assert_same(step.wait(), eager.run(batch))


def test_a_capture_failure_is_reported(toy, tiny_model, monkeypatch):
    monkeypatch.setattr(ops.embed, "portable", _reads)
    with pytest.raises(OnwardError, match=r"graph of 64 tokens .*--enforce-eager.* not permitted"):
        load_toy(tiny_model)


def _reads(table, token_ids, scale):
    assert torch.all(token_ids >= 0)
    return table.matrix[token_ids].float() * scale
