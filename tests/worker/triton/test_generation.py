"""A tiny model, through the runner and these kernels."""

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

from onward_protocol.forward import PENDING
from onward_worker.kernels import ops, platforms
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.ops import AttentionSpec
from onward_worker.kernels.triton import deterministic
from tests.worker.batches import block_tables, load, make_batch, metadata_of, sampled
from tests.worker.triton.device import DEVICE, ON_GPU, attention_operands, each_dtype

pytestmark = pytest.mark.triton

VOCAB = 120
INTERPRETED = platforms.Platform(
    "interpreter", "cpu", lambda: True, kernels.__name__, deterministic.__name__
)


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    config = LlamaForCausalLM.config_class(
        vocab_size=VOCAB,
        hidden_size=48,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=256,
        initializer_range=0.2,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture
def start(reference, tmp_path, monkeypatch):
    reference.save_pretrained(tmp_path)
    if not ON_GPU:
        monkeypatch.setattr(platforms, "PLATFORMS", (INTERPRETED,))
    return lambda **options: load(str(tmp_path), device="auto", max_num_seqs=4, **options)


@pytest.fixture
def rows_alike(monkeypatch):
    """A GPU sums every row of a tile in one order. The BLAS under the interpreter does not."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None].astype(dtype) * b).sum(-2))


def prompts_of(*lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(VOCAB, size=length).tolist() for length in lengths]


def test_greedy_tokens_and_logprobs_equal_those_of_transformers(reference, start):
    runner, prompts, steps = start(dtype="float32"), prompts_of(30, 3), 4
    assert (ops.attention.kernel, ops.sample.kernel) == (kernels.attention, kernels.sample)
    tables = block_tables([len(prompt) + steps for prompt in prompts])
    chunks, cached, tokens, logprobs = prompts, [0, 0], [], []
    for step in range(steps):
        output = runner.run(sampled(make_batch(chunks, cached, tables), num_logprobs=0))
        tokens.append(output.tokens.copy())
        logprobs.append(output.logprobs.chosen.copy())
        chunks, cached = [[PENDING]] * 2, [len(prompt) + step for prompt in prompts]

    for row, prompt in enumerate(prompts):
        expected = reference.generate(
            torch.tensor([prompt]),
            max_new_tokens=steps,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert [step[row] for step in tokens] == expected.sequences[0, len(prompt) :].tolist()
        best = torch.cat(expected.logits).log_softmax(1).amax(1)
        np.testing.assert_allclose([step[row] for step in logprobs], best, atol=1e-4)


@pytest.mark.slow
@each_dtype
@pytest.mark.usefixtures("rows_alike")
def test_deterministic_logits_are_the_same_alone_in_a_batch_and_chunked(start, dtype):
    runner = start(dtype=str(dtype).removeprefix("torch."), deterministic=True)
    assert ops.linear.kernel is deterministic.linear
    prompt, other = prompts_of(7, 4)

    def logits(chunks, cached, tables):
        return runner.run(make_batch(chunks, cached, tables)).logits.copy()

    alone = logits([prompt], [0], [[1]])
    in_a_batch = logits([other[:3], prompt[:2]], [0, 0], [[2], [3]])[3:]
    beside_a_decode = logits([prompt[2:6], other[3:]], [2, 3], [[3], [2]])[:4]
    decoded = logits([prompt[6:]], [6], [[3]])
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(np.concatenate([in_a_batch, beside_a_decode, decoded]), alone)


@pytest.mark.slow
@each_dtype
@pytest.mark.usefixtures("rows_alike")
@pytest.mark.parametrize("window", [None, 100])
def test_deterministic_attention_is_the_same_however_a_long_context_is_cut(window, dtype):
    """Long enough for a split to get a second tile of keys, and for rows to span two tiles."""
    spec = AttentionSpec(window)
    query, cache, whole = attention_operands([40, 3], [500, 70], (3, 1, 16), dtype)
    expected, tables = deterministic.attention(query, cache, whole, spec), whole.host.block_tables
    for first, count in [(11, 1), (12, 1), (39, 1), (5, 30)]:
        rows = [41, *range(first, first + count)]
        metadata = metadata_of([1, count], [71, 500 + first], tables[::-1], DEVICE)
        actual = deterministic.attention(query[rows], cache, metadata, spec)
        assert torch.equal(actual, expected[rows])
