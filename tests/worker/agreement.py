"""Holds a family to transformers, on a tiny random checkpoint."""

import dataclasses
import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from onward_protocol import ForwardInput
from onward_protocol.embedding import EmbeddingInput, InputEmbeddings
from tests.worker.batches import block_tables, load, make_batch

PROMPTS = [np.random.default_rng(n).integers(300, size=n).tolist() for n in (70, 1, 33)]
SETTINGS = [("portable", "float32", 1e-4), ("cpu", "float32", 1e-4), ("cpu", "auto", 0.04)]
EXACT_ON_CPU = SETTINGS[1:2]


@functools.lru_cache(maxsize=1)
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def expected_logits(folder):
    reference.cache_clear()  # Tests edit their checkpoints.
    model = reference(str(folder))
    with torch.no_grad():
        return torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]).numpy()


def all_logits(runner, prompts=PROMPTS):
    return runner.run(ForwardInput.from_prompts(prompts, 32, all_positions=True)).logits.copy()


def mixed_logits(runner):
    """Steps in which one prompt decodes, one goes on in chunks and one has yet to begin."""
    tables, done, rows = block_tables(list(map(len, PROMPTS))), [0, 0, 0], [[], [], []]
    for counts in ([37, 0, 31], [31, 1, 1], [1, 0, 1], [1, 0, 0]):
        chunks = [prompt[at : at + n] for prompt, at, n in zip(PROMPTS, done, counts, strict=True)]
        logits = runner.run(make_batch(chunks, done, tables)).logits.copy()
        for own, part in zip(rows, np.split(logits, np.cumsum(counts)[:-1]), strict=True):
            own.append(part)
        done = np.add(done, counts).tolist()
    return np.concatenate([part for own in rows for part in own])


def embedded_logits(runner, folder):
    """Of the first prompt, given as what transformers takes for `inputs_embeds`."""
    with torch.no_grad():
        rows = reference(str(folder)).get_input_embeddings()(torch.tensor(PROMPTS[0])).numpy()
    batch = ForwardInput.from_prompts([[0] * len(rows)], 32, all_positions=True)
    group = EmbeddingInput(InputEmbeddings(batch.positions, rows))
    return runner.run(dataclasses.replace(batch, embedding=group)).logits


def assert_agrees(folder, expected=None, settings=SETTINGS):
    """Each prompt alone, and all in mixed batches. On the CPU kernels the two are the same bits."""
    is_plain = expected is None
    expected = expected_logits(folder) if is_plain else expected
    for device, dtype, tolerance in settings:
        runner = load(str(folder), device=device, dtype=dtype)
        alone = np.concatenate([all_logits(runner, [prompt]) for prompt in PROMPTS])
        mixed = mixed_logits(runner)
        if is_plain:
            given = embedded_logits(runner, folder)
            np.testing.assert_allclose(given, expected[: len(given)], atol=tolerance)
        np.testing.assert_allclose(alone, expected, atol=tolerance)
        np.testing.assert_allclose(mixed, alone, rtol=0, atol=0 if device == "cpu" else tolerance)
