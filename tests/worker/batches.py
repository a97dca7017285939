"""Builds batches and their tensors for the worker's tests."""

import dataclasses

import numpy as np
import torch

from onward_protocol import AttentionInput, BatchMeta, ForwardInput, Sampling
from onward_protocol.control import WorkerConfig
from onward_protocol.sampling import NO_LOGPROBS, SAMPLE
from onward_worker.kernels import layout
from onward_worker.kernels.operands import BLOCK_SIZE, Packing, SamplingRows
from onward_worker.tasks.loading import load_runner


def ints(values):
    return np.array(values, np.int32)


def load(model, **options):
    return load_runner(
        WorkerConfig(model, address="", standalone=True, **{"device": "cpu"} | options)
    )


def block_tables(kv_lens, seed=0):
    """Scattered blocks from 1 up, enough for each length."""
    counts = [-(-length // BLOCK_SIZE) for length in kv_lens]
    blocks = iter(np.random.default_rng(seed).permutation(sum(counts)) + 1)
    tables = np.zeros((len(counts), max(counts, default=0)), np.int32)
    for row, count in zip(tables, counts, strict=True):
        row[:count] = [next(blocks) for _ in range(count)]
    return tables


def make_batch(chunks, cached, tables, logit_rows=None):
    """A logits-only batch that appends each chunk of tokens to a sequence's cached ones."""
    lens = ints([len(chunk) for chunk in chunks])
    attention = AttentionInput(lens, ints(cached), ints(tables))
    return ForwardInput(
        token_ids=ints([token for chunk in chunks for token in chunk]),
        positions=ints([c + i for c, n in zip(cached, lens, strict=True) for i in range(n)]),
        logit_rows=lens if logit_rows is None else ints(logit_rows),
        meta=BatchMeta.describe(0, attention),
        attention=attention,
    )


def sampled(batch, slots=None, **settings):
    """The same batch, sampling from each sequence's last token. Greedy by default."""
    count = batch.meta.num_sequences
    values = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
    values |= {"num_logprobs": NO_LOGPROBS} | settings
    dtypes = {"top_k": np.int32, "num_logprobs": np.int32, "seed": np.int64}
    group = Sampling(
        targets=np.full(count, SAMPLE, np.int32),
        slots=ints(range(count) if slots is None else slots),
        **{name: np.full(count, v, dtypes.get(name, np.float32)) for name, v in values.items()},
    )
    return dataclasses.replace(batch, logit_rows=np.ones(count, np.int32), sampling=group)


def _tensors(group, arrays, device, **others):
    names = {field.name for field in dataclasses.fields(group)} - set(others)
    return group(**others, **{n: torch.from_numpy(ints(arrays[n])).to(device) for n in names})


def packing_of(query_lens, logit_rows, slots=None, device="cpu"):
    slots = range(len(query_lens)) if slots is None else slots
    arrays = layout.packing(ints(query_lens), ints(logit_rows)) | {"slots": list(slots)}
    return _tensors(Packing, arrays, device)


def metadata_of(query_lens, cached, tables, device="cpu"):
    return layout.attention_metadata(
        AttentionInput(*map(ints, (query_lens, cached, tables))), device
    )


def sampling_rows(count, device="cpu", **settings):
    """Each setting is one value for all rows, or a list."""
    values = {"targets": SAMPLE, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
    values |= {"row_positions": 0, "num_logprobs": NO_LOGPROBS} | settings
    dtypes = dict.fromkeys(("temperature", "top_p", "min_p"), torch.float32) | {"seed": torch.int64}
    return SamplingRows(
        **{
            name: torch.tensor(v, dtype=dtypes.get(name, torch.int32), device=device)
            .expand(count)
            .contiguous()
            for name, v in values.items()
        }
    )
