"""Fits the context and the KV cache to the memory at hand."""

import sys

from onward_protocol.control import WorkerConfig, WorkerInfo
from onward_protocol.errors import OnwardError
from onward_worker.kernels.operands import BLOCK_SIZE
from onward_worker.models.config import DecoderConfig

_BATCHED_TOKENS = 512
_LOGIT_ROWS = 256
_LEAST_CONTEXT = 256
_CACHE_SHARE = 0.5
"""Of the memory left once the weights are loaded."""


def context_length(config: WorkerConfig, model: DecoderConfig) -> int:
    if (config.max_model_len or 0) > model.max_position_embeddings:
        raise OnwardError(
            f"--max-model-len {config.max_model_len} is more than the model's context of "
            f"{model.max_position_embeddings} tokens"
        )
    return config.max_model_len or model.max_position_embeddings


def choose_limits(
    config: WorkerConfig, model: DecoderConfig, block_bytes: int, free_bytes: int
) -> WorkerInfo:
    budget = config.kv_cache_memory_bytes or int(free_bytes * _CACHE_SHARE)
    if budget > free_bytes:
        raise OnwardError(
            f"too little memory: the KV cache needs {megabytes(budget)}, "
            f"and {megabytes(free_bytes)} is free"
        )
    context = context_length(config, model)
    usable = min(budget // block_bytes - 1, config.max_num_seqs * _blocks(context))
    needed = config.max_model_len or min(context, _LEAST_CONTEXT)
    if usable < _blocks(needed):
        raise OnwardError(
            f"too little memory: a context of {needed} tokens needs a KV cache of "
            f"{megabytes((_blocks(needed) + 1) * block_bytes)}, and it may have {megabytes(budget)}"
        )
    if usable < _blocks(context):
        context = usable * BLOCK_SIZE
        print(f"onward: memory limits the context to {context} tokens", file=sys.stderr)
    tokens = config.max_num_batched_tokens or (context if config.standalone else _BATCHED_TOKENS)
    return WorkerInfo(
        vocab_size=model.vocab_size,
        max_model_len=context,
        block_size=BLOCK_SIZE,
        num_blocks=usable + 1,
        max_idle_blocks=usable if config.kv_cache_memory_bytes else _blocks(context),
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=tokens,
        max_logit_rows=max(config.max_num_seqs, tokens if config.standalone else _LOGIT_ROWS),
    )


def megabytes(size: int) -> str:
    return f"{max(size, 0) / 1e6:,.1f} MB"


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
