"""Times transformers' modes for `gpu.py`, in a process of its own and with no HTTP in the way."""

import gc
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_shapes import SHAPES, Load, ShapeName
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)


def _generate(model: Any, prompts: torch.Tensor, new_tokens: int, **options: Any) -> int:
    mask = torch.ones_like(prompts)
    output = model.generate(prompts, attention_mask=mask, max_new_tokens=new_tokens, **options)
    return output.cpu().numel() - prompts.numel()


def _continuous(model: Any, prompts: torch.Tensor, new_tokens: int) -> int:
    settings = GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1, do_sample=False)
    # By default it takes nearly all the memory, which on a CPU is the whole machine's.
    memory = ContinuousBatchingConfig(max_memory_percent=0.03) if prompts.is_cpu else None
    outputs = model.generate_batch(prompts.tolist(), settings, memory, persistent_manager=True)
    return sum(len(output.generated_tokens) for output in outputs.values())


_MODES = {
    "generate": _generate,
    # On a GPU, a static cache makes transformers compile the decode step into CUDA graphs.
    "static cache": partial(_generate, cache_implementation="static"),
    "continuous batching": _continuous,
}
# The likely winners come early, in case time runs out. Continuous batching comes last, because it
# changes the model's attention and keeps the device's memory.
_TRIALS = (
    ("batch", "generate"),
    ("single", "static cache"),
    ("single", "generate"),
    ("batch", "static cache"),
    ("batch", "continuous batching"),
)


def _tokens_per_second(model: Any, load: Load, mode: str) -> float:
    """Of the second run, since the first compiles."""
    for _ in range(2):
        shape = (load.streams, load.prompt_tokens)
        prompts = torch.randint(model.config.vocab_size, shape, device=model.device)
        start = time.perf_counter()
        tokens = _MODES[mode](model, prompts, load.new_tokens)
    return tokens / (time.perf_counter() - start)


def main(folder: str, shape: str, device: str, results_file: str) -> None:
    config = AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    results: dict[str, dict[str, float]] = {}
    for workload, mode in _TRIALS:
        gc.collect()
        try:
            rate = _tokens_per_second(model, getattr(SHAPES[ShapeName(shape)], workload), mode)
        except Exception as error:
            print(f"transformers, {workload}, {mode}: failed: {error!r:.300}", flush=True)
            continue
        print(f"transformers, {workload}, {mode}: {rate:,.1f} tokens/s", flush=True)
        results.setdefault(workload, {})[mode] = rate
        Path(results_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
