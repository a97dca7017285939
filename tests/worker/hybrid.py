"""A tiny Qwen3.5, and random steps of the delta rule."""

import random

import torch
from transformers import Qwen3_5ForCausalLM

from onward_worker.kernels.operands import MAX_STATE_LAG, StateRows
from onward_worker.kernels.ops import DeltaRule
from tests.checkpoints import save_tiny
from tests.worker.batches import block_tables, metadata_of

TINY_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}


class LongMemory(Qwen3_5ForCausalLM):
    """As initialised, a state forgets within a few tokens, which would hide a wrong one."""

    def save_pretrained(self, folder, **options):
        for name, parameter in self.named_parameters():
            if name.endswith("A_log"):
                parameter.data = torch.linspace(-6, 1, len(parameter)).to(parameter.dtype)
        plain = Qwen3_5ForCausalLM(self.config)
        plain.load_state_dict(self.state_dict(), assign=True)
        plain.save_pretrained(folder, **options)


def save_tiny_hybrid(folder, **options):
    return save_tiny(folder, LongMemory, **TINY_HYBRID | options)


def random_rule(shape, device="cpu"):
    sizes = [(shape.taps, shape.convolved), shape.value_heads, shape.value_heads, shape.value_dim]
    convolution, rates, bias, gain = (torch.randn(size).to(device) for size in sizes)
    return DeltaRule(shape, convolution, rates.exp() / 20, bias, gain, 1e-6)


def run_in_steps(kernel, rule, texts, seed, longest=70):
    """Each text's results, from steps of random sizes that end in drafts and leave a random lag.

    The states begin as NaN, and every step also has a made-up sequence in the padding state.
    """
    rng, like = random.Random(seed), texts[0]
    shape = (len(texts) + 1, 2, rule.shape.state_floats)
    states = torch.full(shape, torch.nan, device=like.device)[:, 1]
    cached, held, results = [0] * len(texts), [0] * len(texts), [[] for _ in texts]
    while any(at < len(text) for at, text in zip(cached, texts, strict=True)):
        most = rng.choice([1, 3, longest])
        real = [
            text[at : at + rng.randint(0, most)] for at, text in zip(cached, texts, strict=True)
        ]
        chunks, settled = [], []
        for part, at, taken in zip(real, cached, held, strict=True):
            drafts = torch.randn(rng.choice([0, 2]) if len(part) else 0, like.shape[1]).to(like)
            chunks.append(torch.cat([part, drafts]))
            lag = rng.choice([0, 1, MAX_STATE_LAG - len(drafts)])
            settled.append(max(taken, at + len(part) - lag) if len(part) else taken)
        lens, starts = [*map(len, chunks), 1], [*cached, 77]
        tables = block_tables([new + old for new, old in zip(lens, starts, strict=True)])
        columns = ([*range(len(texts), 0, -1), 0], [*held, 77], [*settled, 77])
        rows = StateRows(*torch.tensor(columns, dtype=torch.int32, device=like.device))
        metadata = metadata_of(lens, starts, tables, like.device)
        out = kernel(torch.cat([*chunks, like[:1]]), states, rule, rows, metadata).split(lens)
        for index, part in enumerate(real):
            results[index].append(out[index][: len(part)])
            cached[index] += len(part)
        held = settled
    return torch.cat([part for own in results for part in own])


def run_whole(kernel, rule, texts):
    lens, device = list(map(len, texts)), texts[0].device
    states = torch.empty(len(texts), rule.shape.state_floats, device=device)
    columns = (range(len(texts)), [0] * len(texts), lens)
    rows = StateRows(*torch.tensor(columns, dtype=torch.int32, device=device))
    metadata = metadata_of(lens, [0] * len(texts), block_tables(lens), device)
    return kernel(torch.cat(texts), states, rule, rows, metadata)
