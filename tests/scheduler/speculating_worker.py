"""The real speculative runner around the fake worker, with a drafter that is often right."""

import random
from types import SimpleNamespace

from onward_protocol.forward import validate
from onward_worker.distributed.groups import RankGroup
from onward_worker.runner.base import Launched
from onward_worker.tasks.generate.speculation.drafts import AcceptanceRate, TokenHistory
from onward_worker.tasks.generate.speculation.runner import SpeculativeRunner
from tests.scheduler.fake_worker import FakeWorker, sample

FINISHED = SimpleNamespace(query=lambda: True, synchronize=lambda: None)


class LuckyDrafter:
    needs_next_tokens = False

    def __init__(self, history):
        self.history, self.random = history, random.Random(0)

    def acceptance(self, chain):
        return self.random.random()

    def extend(self, batch, chains):
        history = self.history
        for chain in chains:
            context = history.tokens[chain.slot, : chain.end].tolist()
            token = sample(context, int(batch.sampling.seed[chain.index]))
            chain.extend(history, token if self.random.random() < 0.8 else 3, AcceptanceRate(0.5))

    def follow(self, batch, launched):
        pass

    def rewind(self, slot, position):
        pass


class SpeculatingWorker(FakeWorker):
    def __init__(self, info):
        super().__init__(info)
        runner = SimpleNamespace(limits=info, launch=lambda b: Launched(self.compute(b), FINISHED))
        runner.ranks = RankGroup()
        drafter = LuckyDrafter(TokenHistory(info))
        self.runner = SpeculativeRunner(
            runner, drafter.history, [drafter], info.max_drafts, frozenset()
        )
        self.runner._planner.may_draft = lambda _: drafter.random.random() < 0.8

    def run(self, batch):
        validate(batch, self.info)
        return self.runner.launch(batch).wait()
