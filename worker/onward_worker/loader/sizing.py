"""Fits the context and the KV cache to the memory at hand."""

import gc
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from onward_protocol.arrays import ceil_div
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.limits import BatchingLimits, WorkerInfo
from onward_worker import host
from onward_worker.distributed.groups import RankGroup
from onward_worker.kernels.operands import BLOCK_SIZE
from onward_worker.kernels.platforms import Platform
from onward_worker.models.config import ModelConfig

OUT_OF_MEMORY = (
    "the worker ran out of memory; lower --max-num-batched-tokens, --max-num-seqs, "
    "--max-model-len or, on a GPU, --gpu-memory-utilization"
)

_CPU_TOKENS = 528
"""Four of the matmul's row blocks."""
_ACCELERATOR_TOKENS = 8192
_ACCELERATOR_LOGIT_ROWS = 4096
"""For a standalone worker, where every token may need a row of the whole vocabulary."""
_LOGIT_ROWS = 256
_CPU_STEP_SECONDS = 600
_ACCELERATOR_STEP_SECONDS = 30
_MIN_CONTEXT = 256
_MIN_PAIR_BYTES = 4
"""One element of a key and one of a value, in 16 bits."""
_WEIGHTS_SHARE = 0.85
"""Of the free memory: the most that leaves room to pack them, and for a KV cache."""
_CPU_CACHE_SHARE = 0.5
"""Of the memory left once the weights are loaded."""
_RESIDENT_SHARE = 0.75
"""Of one context: what cached prefixes may keep resident when no request needs it.

The scheduler raises that whenever a prompt misses a block that was evicted.
"""
_MAX_SAVED_STATES = 32
_HEADROOM = 0.97
"""Of what other programs have left of an accelerator."""


class Sizing:
    """Made before the weights are loaded, to tell this worker's memory from others'."""

    def __init__(
        self,
        config: WorkerConfig,
        model: ModelConfig,
        platform: Platform,
        ranks: RankGroup | None = None,
    ) -> None:
        """All of `ranks` come to the same limits."""
        if (config.max_model_len or 0) > model.max_position_embeddings:
            raise OnwardError(
                f"--max-model-len {config.max_model_len} is more than the model's context of "
                f"{model.max_position_embeddings} tokens"
            )
        self._config, self._model, self._platform = config, model, platform
        self._ranks = ranks or RankGroup()
        self._states = 1 if model.state_shape[0] else 0
        self._free_at_start = self.free_bytes()
        # The RoPE table is built for this context before the cache is sized.
        token_bytes = model.kv_layers * model.least_key_width * _MIN_PAIR_BYTES
        free = self._free_at_start * config.rank.tensor_size
        affordable = max(self._agree(free // max(token_bytes, 1)), _MIN_CONTEXT)
        self.context = config.max_model_len or min(model.max_position_embeddings, affordable)
        usual = _ACCELERATOR_TOKENS if platform.is_accelerator else _CPU_TOKENS
        self._step_tokens = config.max_num_batched_tokens or usual
        self._smaller: list[tuple[str, float]] | None = None

    def check_weights(self, size: float, smaller: Iterable[tuple[str, float]]) -> None:
        """`smaller` gives the size under each `--quantization`, the most accurate first."""
        choices = [(name, own) for name, own in smaller if own < size]
        if self._smaller is None:  # The first weights are the target's.
            self._smaller = choices
        advice = self._advise(choices) or "; no --quantization would fit"
        check_memory(f"loading {self._config.model}", size, self._free_at_start, advice)

    def _advise(self, smaller: Iterable[tuple[str, float]], cache: float = 0) -> str:
        room = _WEIGHTS_SHARE * self._free_at_start
        if self._platform.is_accelerator:
            room = room * self._config.gpu_memory_utilization - cache
        else:
            room -= cache / _CPU_CACHE_SHARE
        fitting = (
            f"; --quantization {name} would fit, in {_megabytes(own)}"
            for name, own in smaller
            if own < room
        )
        return next(fitting, "")

    def has_room_for(self, size: int) -> bool:
        """Whether something optional would leave most of the free memory to the cache."""
        return bool(
            self._agree(2 * size < self.free_bytes() - (self._config.kv_cache_memory_bytes or 0))
        )

    def choose_limits(
        self, block_bytes: int, state_bytes: int, start: Callable[[WorkerInfo], object]
    ) -> WorkerInfo:
        """`start` makes a runner that is ready to serve within the limits given."""
        budget = self._cache_budget(start)
        if state_bytes:  # Recurrent states get at most half of the cache's memory.
            self.make_room_for_states(self._agree(budget // 2 // state_bytes))
            budget -= self._states * state_bytes
        config, context = self._config, self.context
        usable = min(self._agree(budget // block_bytes) - 1, config.max_num_seqs * _blocks(context))
        needed = config.max_model_len or min(context, _MIN_CONTEXT)
        if usable < _blocks(needed):
            measured = self._platform.is_accelerator and not config.kv_cache_memory_bytes
            size = (_blocks(needed) + 1) * block_bytes
            raise OnwardError(
                f"too little memory: a context of {needed} tokens needs a KV cache of "
                f"{_megabytes(size)}, and it may have {_megabytes(budget)}"
                + ("; raise --gpu-memory-utilization" if measured else "")
                + ("" if config.kv_cache_memory_bytes else self._advise(self._smaller or (), size))
            )
        if usable < _blocks(context):
            context = usable * BLOCK_SIZE
            print(f"onward: memory limits the context to {context} tokens", file=sys.stderr)
        return self.limits(context, usable)

    def with_whole_prompts(self, limits: WorkerInfo) -> WorkerInfo:
        """For a model that must prefill each prompt in one step."""
        batching = BatchingLimits(caches_prefixes=False, whole_prompts_up_to=self._step_tokens)
        tokens = max(self._step_tokens, limits.max_model_len)
        return replace(limits, batching=batching, max_num_batched_tokens=tokens)

    def make_room_for_states(self, affordable: int) -> None:
        saved = max(min(affordable // 4, _MAX_SAVED_STATES), 1)
        if (slots := affordable - saved - 1) < 1:
            raise OnwardError(
                f"too little memory: half of the cache must hold 3 recurrent states, and holds "
                f"{max(affordable, 0)}"
            )
        if slots < self._config.max_num_seqs:
            self._config = replace(self._config, max_num_seqs=slots)
            print(f"onward: memory limits a step to {slots} sequences", file=sys.stderr)
        self._states = 1 + self._config.max_num_seqs + saved

    def _cache_budget(self, start: Callable[[WorkerInfo], object]) -> int:
        if wanted := self._config.kv_cache_memory_bytes:
            check_memory("the KV cache", wanted, self.free_bytes())
            return wanted
        if not self._platform.is_accelerator:
            return int(self.free_bytes() * _CPU_CACHE_SHARE)
        _, total = self._platform.runtime.mem_get_info()
        allowed = min(total * self._config.gpu_memory_utilization, self._free_at_start * _HEADROOM)
        return int(allowed) - self._peak_without_cache(start)

    def _peak_without_cache(self, start: Callable[[WorkerInfo], object]) -> int:
        """Weights, graphs and the largest step, measured on a runner with one block."""
        runtime = self._platform.runtime
        runtime.reset_peak_memory_stats()
        runner = start(self.limits(self.context, usable=1))
        lasting = self._free_at_start - self.free_bytes()
        passing: int = runtime.max_memory_allocated() - runtime.memory_allocated()
        del runner
        gc.collect()
        self._release()
        return lasting + passing

    def limits(self, context: int, usable: int) -> WorkerInfo:
        config, accelerator = self._config, self._platform.is_accelerator
        tokens = self._step_tokens
        if config.standalone and not config.max_num_batched_tokens:
            tokens = min(context, _ACCELERATOR_LOGIT_ROWS) if accelerator else context
        # Only on a CPU does a block cost nothing until it is used.
        committed = accelerator or config.kv_cache_memory_bytes
        return WorkerInfo(
            vocab_size=self._model.vocab_size,
            max_model_len=context,
            block_size=BLOCK_SIZE,
            num_blocks=usable + 1,
            resident_blocks=usable if committed else int(_RESIDENT_SHARE * _blocks(context)),
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=tokens,
            max_logit_rows=max(config.max_num_seqs, tokens if config.standalone else _LOGIT_ROWS),
            longest_step=_ACCELERATOR_STEP_SECONDS if accelerator else _CPU_STEP_SECONDS,
            hidden_size=self._model.hidden_size,
            num_states=self._states,
        )

    def _agree(self, count: int) -> int:
        return int(self._ranks.least(int(count)))

    def free_bytes(self) -> int:
        if not self._platform.is_accelerator:
            return host.memory_share()
        self._release()
        return int(self._platform.runtime.mem_get_info()[0])

    def _release(self) -> None:
        # HPU has no such function: its allocator holds the whole device.
        if hasattr(self._platform.runtime, "empty_cache"):
            self._platform.runtime.empty_cache()


def check_memory(what: str, size: float, free: int, advice: str = "") -> None:
    if size > free:
        raise OnwardError(
            f"too little memory: {what} needs at least {_megabytes(size)}, "
            f"and {_megabytes(free)} is free{advice}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Libraries and vendors report it as a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error).lower() for phrase in ("out of memory", "can't allocate memory")
    )


def _megabytes(size: float) -> str:
    return f"{max(size, 0) / 1e6:,.1f} MB"


def _blocks(tokens: int) -> int:
    return ceil_div(tokens, BLOCK_SIZE)
