"""A tenant's grammars wait for its memory and its threads, and for no other tenant's."""

import threading

import numpy as np
import pytest

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.tasks.generate.guidance import masks as budget
from onward_worker.tasks.generate.guidance import matching
from onward_worker.tasks.generate.guidance.masks import GrammarBudget, GrammarMasks
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary
from tests.checkpoints import SMOL_135M
from tests.worker.batches import ints


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(ModelFiles(SMOL_135M), 49152, frozenset({2}))


def follow(pattern, vocabulary, share, padding=0):
    return GrammarMasks(f"start: /{pattern}/{' ' * padding}".encode(), ints([2]), vocabulary, share)


def test_large_grammars_take_turns_and_small_ones_pass(vocabulary, monkeypatch):
    monkeypatch.setattr(budget, "_MAX_BYTES", 0)
    share = GrammarBudget(vocabulary)
    large = [follow(letter, vocabulary, share, padding=100_000) for letter in "abc"]
    jobs = [grammar.mask_after(ints([])) for grammar in large]
    assert follow("d", vocabulary, share).mask_after(ints([])).result(60).any()
    for index, grammar in enumerate(large):
        assert jobs[index].result(60).any()
        assert not any(job.running() or job.done() for job in jobs[index + 1 :])
        grammar.close()
        share.settle()


def test_growing_grammars_stay_within_the_budget_and_keep_their_masks(vocabulary, monkeypatch):
    monkeypatch.setattr(budget, "_MAX_BYTES", most := 1 << 20)
    monkeypatch.setattr(matching, "_MEASURE_EVERY_SECONDS", -1)
    pattern, share = "[a-z ]*a[a-z ]{200}", GrammarBudget(vocabulary)
    grammars = [follow(pattern, vocabulary, share, padding) for padding in range(3)]
    tokens = vocabulary.tokenizer.result().tokenize_str("a banana and a papaya at a bazaar " * 3)
    for length in range(len(tokens)):
        first, *others = (each.mask_after(ints(tokens[:length])).result(60) for each in grammars)
        assert all(np.array_equal(first, other) for other in others)
        share.settle()
        assert all(each.compiled.nbytes <= budget._SMALL_BYTES for each in grammars[1:])
    assert grammars[0].compiled.nbytes > most + budget._SMALL_BYTES


def test_a_tenant_cannot_take_every_thread_and_its_jobs_end_with_it(vocabulary, monkeypatch):
    released, compiled, compile_now = threading.Event(), [], matching.LLMatcher

    def compile_slowly(tokenizer, source, **options):
        if "slow" in source:
            compiled.append(source)
            released.wait(60)
        return compile_now(tokenizer, source, **options)

    monkeypatch.setattr(matching, "LLMatcher", compile_slowly)
    share = GrammarBudget(vocabulary)
    grammars = [follow(f"slow{index}", vocabulary, share) for index in range(100)]
    jobs = [grammar.mask_after(ints([])) for grammar in grammars]
    assert (
        follow("yes", vocabulary, GrammarBudget(vocabulary)).mask_after(ints([])).result(30).any()
    )
    for grammar in grammars:
        grammar.close()
    share.settle()
    released.set()
    begun = [job.result(60) for job in jobs if not job.cancelled()]
    assert len(begun) == len(compiled) == budget._MAX_THREADS
