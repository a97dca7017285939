"""What the scheduler chooses to run. That its answers are right is in test_invariants.py."""

import pytest

from onward_protocol.forward import PENDING, ForwardType
from onward_protocol.requests import Finish
from tests.scheduler.fake_worker import POISON, generate, limits, logits, undisturbed
from tests.scheduler.rig import Rig


def computed(batches):
    return sum(len(batch.token_ids) for batch in batches)


def serve(rig, *requests):
    batches = rig.run(*requests)
    for request in requests:
        assert rig.inbox.outcome(request) == undisturbed(request)
    return batches


def test_a_long_prompt_is_chunked_beside_decoding():
    rig = Rig(limits(max_num_batched_tokens=8))
    batches = serve(rig, generate(0, [0] * 8, 4), generate(1, [1] * 17, 1))
    assert [b.attention.query_lens.tolist() for b in batches] == [[8], [1, 7], [1, 7], [1, 3]]
    assert [b.logit_rows.tolist() for b in batches] == [[1], [1, 0], [1, 0], [1, 1]]
    assert batches[1].meta.forward_type == ForwardType.MIXED
    assert batches[1].token_ids[0] == PENDING


def test_a_request_may_fill_the_context_and_the_whole_cache():
    rig = Rig(limits(max_model_len=16, num_blocks=5))
    assert computed(serve(rig, generate(0, [1] * 6, 10))) == 15
    serve(rig, logits(1, [1] * 16, 2), generate(2, [1] * 16, 0, first_row=0))
    assert rig.scheduler.stats().preemptions == 0


def test_a_stop_token_wastes_one_step():
    request = generate(0, [1, 2], 100, stop_token_ids=(2,))
    rows, ending = undisturbed(request)
    assert ending == Finish.STOP
    assert len(serve(Rig(limits()), request)) == len(rows) + 1


def test_a_request_with_no_rows_needs_no_step():
    assert serve(Rig(limits()), generate(0, [1], 0), generate(1, [1, 2], 0)) == []


def test_scored_prompts_keep_the_row_budget_and_reuse_only_unscored_positions():
    rig = Rig(limits(max_logit_rows=4))
    batches = serve(rig, generate(0, [1] * 11, 0, first_row=0))
    assert [batch.logit_rows.tolist() for batch in batches] == [[4], [4], [2]]
    assert computed(serve(rig, generate(1, [1] * 11, 0, first_row=6))) == 4


def test_logits_batches_alternate_with_sampling():
    rig = Rig(limits(max_logit_rows=2))
    batches = serve(rig, generate(0, [0], 4), logits(1, [1] * 6, 0))
    assert [batch.logits_only for batch in batches] == [False, True] * 3 + [False]


@pytest.mark.parametrize("shared", [1, 24, 32, 33, 69])
def test_a_shared_prefix_hits_to_the_token(shared):
    rig = Rig(limits(block_size=32))
    serve(rig, generate(0, [1] * 70, 1))
    (batch,) = serve(rig, generate(1, [1] * shared + [2] * 5, 1))
    assert batch.attention.cached_lens.tolist() == [shared]
    assert (batch.block_copy is not None) == bool(shared % 32)
    stats = rig.scheduler.stats()
    assert (stats.prefix_hit_tokens, stats.prefix_queried_tokens) == (shared, 75 + shared)


def test_a_running_request_lends_its_prefix_to_a_whole_burst():
    rig = Rig(limits(block_size=32))
    rig.submit(generate(0, [1] * 24 + [0], 50))
    rig.launch()
    batches = serve(rig, *(generate(n, [1] * 24 + [n, n], 1) for n in (2, 3, 4)))
    assert batches[0].attention.cached_lens.tolist() == [25, 24, 24, 24]


def test_a_burst_computes_its_common_prefix_once():
    requests = [generate(n, [1] * 41 + [n], 1) for n in (2, 3, 4)]
    assert computed(serve(Rig(limits()), *requests)) == 41 + 3


def test_the_best_of_many_siblings_is_found():
    rig = Rig(limits(block_size=8, num_blocks=300, resident_blocks=300))
    prompts = [[a, b, c, 0, 0] for a in range(5) for b in range(5) for c in range(5)]
    serve(rig, *(generate(n, prompt, 1) for n, prompt in enumerate(prompts)))
    for n, prompt in enumerate(prompts):
        assert computed(serve(rig, generate(1000 + n, [*prompt, 1], 1))) == 1


def test_the_next_turn_reuses_generated_tokens():
    rig, first = Rig(limits()), generate(0, [1] * 5, 10)
    serve(rig, first)
    reply = [token for token, _ in undisturbed(first)[0]]
    assert computed(serve(rig, generate(1, [1] * 5 + reply + [3, 4], 1))) == 3


def test_without_prefix_caching_nothing_is_reused():
    rig = Rig(limits(), prefix_caching=False)
    assert [computed(serve(rig, generate(n, [1] * 9, 1))) for n in range(2)] == [9, 9]


def test_eviction_takes_the_least_recently_used_leaf():
    rig = Rig(limits(max_model_len=16, num_blocks=5))
    serve(rig, generate(0, [0] * 8, 1), generate(1, [1] * 8, 1))
    serve(rig, generate(2, [2] * 4, 1))
    assert computed(serve(rig, generate(3, [0] * 4 + [3], 1))) == 1
    assert computed(serve(rig, generate(4, [1] * 4 + [3], 1))) == 1


def test_memory_is_touched_in_order_and_only_up_to_the_resident_limit():
    rig = Rig(limits(resident_blocks=4))
    touched = []
    for n in range(25):
        (batch,) = serve(rig, generate(n, [n // 5, n % 5] * 4, 1, first_row=0))
        touched += batch.attention.block_tables[0].tolist()
    assert list(dict.fromkeys(touched)) == [1, 2, 3, 4]


def test_more_memory_is_touched_once_evicted_prefixes_come_back():
    rig, ids = Rig(limits(resident_blocks=4)), iter(range(99))

    def take_turns():
        return [computed(serve(rig, generate(next(ids), [n] * 9, 1))) for n in range(5)]

    assert take_turns() == [9] * 5
    take_turns()
    assert take_turns() == [1] * 5


def test_a_full_cache_preempts_the_youngest_without_thrashing():
    rig = Rig(limits(max_model_len=64, num_blocks=25), prefix_caching=False)
    requests = [generate(n, [n] * 4, 60) for n in range(5)]
    batches = serve(rig, *requests)
    assert list(rig.inbox.endings) == [0, 1, 2, 3, 4]
    assert 0 < rig.scheduler.stats().preemptions <= 10
    assert computed(batches) < 2 * 5 * 63


def test_a_preempted_sequence_waits_for_its_token_in_flight():
    rig, victim = Rig(limits(max_model_len=8, num_blocks=4)), generate(1, [1] * 4, 4)
    rig.submit(generate(0, [0] * 4, 2), victim)
    rig.launch()
    rig.launch()
    assert rig.scheduler.stats().preemptions == 1
    rig.scheduler.cancel(0)
    assert rig.scheduler.schedule() is None
    rig.run()
    assert rig.inbox.outcome(victim) == undisturbed(victim)


def test_logits_that_are_not_finite_fail_only_their_request():
    rig = Rig(limits())
    rig.submit(generate(0, [1, POISON], 9))
    serve(rig, generate(1, [1, 2], 9))
    assert "NaN" in rig.inbox.endings[0]


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (generate(0, [], 1), "empty"),
        (generate(0, [1, -1], 1), "token is -1"),
        (generate(0, [1, 6], 1), "token is 6"),
        (logits(0, [1] * 257, 0), "length is 257"),
        (generate(0, [1] * 200, 57), "max_tokens is 57, outside 0 to 56"),
        (generate(0, [1], -1), "max_tokens"),
        (logits(0, [1], 1), "first_row"),
        (logits(0, [1], -1), "first_row"),
        (generate(0, [1], 1, seed=2**63), "seed"),
        (generate(0, [1], 1, temperature=float("nan")), "temperature"),
        (generate(0, [1], 1, temperature=1e39), "temperature"),
        (generate(0, [1], 1, top_k=2**31), "top_k"),
        (generate(0, [1], 1, top_p=1.1), "top_p"),
        (generate(0, [1], 1, min_p=-0.1), "min_p"),
        (generate(0, [1], 1, num_logprobs=21), "num_logprobs"),
    ],
)
def test_an_invalid_request_fails_alone(request_, reason):
    rig = Rig(limits())
    rig.submit(request_)
    serve(rig, generate(1, [1], 3, temperature=1e-300))
    assert reason in rig.inbox.endings[0]


def test_a_repeated_id_ends_its_first_holder_too():
    rig = Rig(limits())
    assert rig.run(generate(0, [1], 3), generate(0, [2], 3)) == []
    assert "twice" in rig.inbox.endings[0]
