"""Random traffic on a tiny cache: no block is lost or shared wrongly, and no answer changes."""

import random
from collections import Counter
from dataclasses import replace

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from onward_protocol.requests import Finish
from tests.scheduler.fake_worker import POISON, generate, limits, logits, undisturbed
from tests.scheduler.rig import Rig

CONTEXT = 20


class Traffic(RuleBasedStateMachine):
    rig = None

    @initialize(
        block_size=st.sampled_from([3, 4, 1]),
        extra_blocks=st.integers(0, 6),
        resident_blocks=st.sampled_from([99, 0, 2]),
        max_num_seqs=st.sampled_from([4, 1, 2]),
        max_num_batched_tokens=st.sampled_from([32, 1, 3, 7]),
        max_logit_rows=st.sampled_from([32, 1, 3]),
        max_drafts=st.sampled_from([0, 1, 4]),
        prefix_caching=st.sampled_from([True, True, True, False]),
        deferred_share=st.sampled_from([0, 0, 0.3]),
    )
    def start(self, extra_blocks, prefix_caching, deferred_share, **sizes):
        num_blocks = 1 + -(-CONTEXT // sizes["block_size"]) + extra_blocks
        self.info = limits(max_model_len=CONTEXT, num_blocks=num_blocks, **sizes)
        self.rig = Rig(self.info, prefix_caching)
        luck = random.Random(0)
        self.rig.worker.defers = lambda: luck.random() < deferred_share
        self.requests, self.texts = [], [[]]

    @rule(rng=st.randoms(use_true_random=True), count=st.integers(1, 4))
    def submit(self, rng, count):
        for _ in range(count):
            # Prompts branch off earlier prompts and answers, so that the prefix cache is busy.
            stem = rng.choice(self.texts)[: rng.randint(0, CONTEXT)]
            tail = rng.choices([0, 1, POISON], [30, 30, 1], k=rng.randint(not stem, 5))
            prompt = (stem + tail)[:CONTEXT]
            first_row = rng.choice([len(prompt) - 1] * 3 + [rng.randrange(len(prompt))])
            room = CONTEXT - len(prompt)
            if rng.random() < 0.15:
                request = logits(len(self.requests), prompt, first_row)
            else:
                max_tokens = rng.choice([room, rng.randint(0, room)])
                options = {"seed": rng.randrange(2), "stop_token_ids": rng.choice([(), (), (2,)])}
                request = generate(len(self.requests), prompt, max_tokens, first_row, **options)
                rows, _ = undisturbed(request)
                self.texts.append(prompt[: first_row + 1] + [token for token, _ in rows])
            request = replace(request, tenant=rng.choice("aab"), priority=rng.choice([0, 0, -1]))
            self.requests.append(request)
            self.rig.submit(request)

    @precondition(lambda self: self.rig.scheduler.sequences)
    @rule(data=st.data())
    def cancel(self, data):
        request_id = data.draw(st.sampled_from(sorted(self.rig.scheduler.sequences)))
        self.rig.scheduler.cancel(request_id)
        self.rig.inbox.endings[request_id] = "cancelled"

    @rule()
    def launch(self):
        self.rig.launch()

    @precondition(lambda self: self.rig.queue)
    @rule()
    def answer(self):
        self.rig.answer()

    @rule(steps=st.integers(1, 12))
    def run_overlapped(self, steps):
        for _ in range(steps):
            self.rig.step()
            self.every_block_is_accounted_for()

    @invariant()
    def every_block_is_accounted_for(self):
        pool, size = self.rig.scheduler.kv_cache.pool, self.info.block_size
        sequences = self.rig.scheduler.sequences.values()
        users = Counter(block for sequence in sequences for block in sequence.blocks)
        known = [*users, *pool._idle, *pool._free]
        assert sorted(block.id for block in known) == list(range(1, pool._touched + 1))
        assert pool._touched < self.info.num_blocks
        assert pool.used == len(users)
        assert all(block.users == users[block] for block in known)
        for sequence in sequences:
            # A deferred row writes the same values again, perhaps to a block that is shared.
            unwritten = max(sequence.computed, sequence.published) // size
            assert all(users[block] == 1 for block in sequence.blocks[unwritten:])
        roots = list(self.rig.scheduler.kv_cache.roots.by_scope.values())
        cached = [block for root in roots for block in descendants(root)]
        assert set(cached) == {block for block in known if block.parent is not None}
        assert set(pool._idle) <= set(cached) - set(pool._free)
        order = {block: index for index, block in enumerate(pool._idle)}
        for block in cached:
            assert order.get(block, len(order)) <= order.get(block.parent, len(order))

    @invariant()
    def every_slot_is_accounted_for(self):
        scheduler = self.rig.scheduler
        held = [sequence.slot for sequence in scheduler.sequences.values() if sequence.blocks]
        assert sorted(held + scheduler.kv_cache.slots.free) == list(range(self.info.max_num_seqs))
        assert scheduler.stats().running == len(held)

    def teardown(self):
        if self.rig is None:
            return
        self.rig.run()
        self.every_block_is_accounted_for()
        assert self.rig.scheduler.stats().cache_usage == 0
        for request in self.requests:
            rows, ending = self.rig.inbox.outcome(request)
            expected_rows, expected_ending = undisturbed(request)
            if isinstance(ending, Finish):
                assert (rows, ending) == (expected_rows, expected_ending)
            else:
                assert rows == expected_rows[: len(rows)]
                assert ending == "cancelled" or expected_ending is None
                assert ending is not None


def descendants(block):
    for child in block.children:
        yield child
        yield from descendants(child)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(
    max_examples=450,
    stateful_step_count=40,
    derandomize=True,
    phases=[Phase.generate],  # Shrinking a failure would take longer than the whole suite.
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
