"""Where a CPU step's time goes, kernel by kernel, against the machine's measured limits.

Usage: python bench/cpu_profile.py [--model NAME] [--quantization int8] [SEQUENCES,NEW,CACHED ...]
"""

import argparse
import statistics
import time
from collections import defaultdict

import numpy as np
import torch

from onward_protocol import AttentionInput, BatchMeta, ForwardInput
from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.doctor import peaks
from onward_worker.kernels import platforms
from onward_worker.kernels.cpu.isa import ISA
from onward_worker.kernels.cpu.weights import PackedWeight
from onward_worker.kernels.operands import BLOCK_SIZE
from onward_worker.layers.dense import Linear
from onward_worker.models.registry import identify
from onward_worker.tasks.loading import load_runner

SHAPES = ["1,1,64", "1,4,64", "32,1,128", "1,512,0", "1,512,512", "1,1,4000"]
_ORDINARY_WORD = 0x3A830A83
"""Harmless both as a scale and as two integers."""
_EXPERT_MATMUL = ("multiply", 0)
"""Its label: a recording cannot know which weights it will stream."""


def make_batch(sequences: int, new: int, cached: int) -> ForwardInput:
    pages = -(-(new + cached) // BLOCK_SIZE)
    tables = np.arange(1, sequences * pages + 1, dtype=np.int32).reshape(sequences, pages)
    ones = np.ones(sequences, np.int32)
    attention = AttentionInput(ones * new, ones * cached, tables)
    tokens = np.random.default_rng(0).integers(1000, size=sequences * new, dtype=np.int32)
    positions = np.tile(np.arange(cached, cached + new, dtype=np.int32), sequences)
    return ForwardInput(tokens, positions, ones, BatchMeta.describe(0, attention), attention)


class Profiler:
    def __init__(self, model: str, quantization: Quantization | None) -> None:
        config = WorkerConfig(model, "", device="cpu", quantization=quantization, draft_length=0)
        self._runner = load_runner(config)
        self._recording = self._runner.executor.recording
        self._model = identify(ModelFiles(model))[1]

    def report(self, sequences: int, new: int, cached: int) -> None:
        # Untouched cache pages would all be the kernel's one page of zeros.
        self._runner.step.cache.groups[0][: sequences * -(-(new + cached) // BLOCK_SIZE) + 1].fill_(
            _ORDINARY_WORD
        )
        limits = peaks.measure(platforms.detect("cpu"), torch.bfloat16)
        batch = make_batch(sequences, new, cached)
        seconds = self._time(batch)
        step = sum(seconds.values())
        print(
            f"\n{sequences} x {new} new tokens after {cached}: {step * 1e3:.1f} ms, "
            f"{sequences * new / step:.0f} tokens/s. Limits: {limits.bytes_per_second / 1e9:.0f} "
            f"GB/s, {limits.operations_per_second / 1e9:.0f} GOP/s"
        )
        work = self._work(sequences, new, cached) | self._expert_work(batch)
        for name, taken in sorted(seconds.items(), key=lambda item: -item[1]):
            share = (
                f"{limits.least_seconds(*work[name]) / taken:5.0%} of its limit"
                if name in work
                else ""
            )
            if taken > 0.002 * step:
                print(f"  {name:18}{taken * 1e3:8.2f} ms {taken / step:5.0%} {share}")

    def _time(self, batch: ForwardInput) -> dict[str, float]:
        runs, deadline = [], time.perf_counter() + 0.5
        while len(runs) < 3 or time.perf_counter() < deadline:
            started = time.perf_counter()
            self._runner.run(batch)
            run = defaultdict(float, python=time.perf_counter() - started)
            for label, taken in zip(self._recording.labels, self._recording.seconds(), strict=True):
                run["experts" if label == _EXPERT_MATMUL else label[0]] += taken
                run["python"] -= taken
            runs.append(run)
        return {name: statistics.median(run[name] for run in runs) for name in runs[0]}

    def _work(self, sequences: int, new: int, cached: int) -> dict[str, tuple[int, int]]:
        """The least bytes and operations of the two kernels that have a limit worth naming."""
        model, tokens = self._model, sequences * new
        layers, width, queries = (
            model.num_hidden_layers,
            model.hidden_size,
            model.num_attention_heads * model.head_size,
        )
        qkv = width * (queries + 2 * model.kv_heads * model.head_size)
        *earlier, last = (
            width * queries + _dense_weights(layer.mlp) for layer in self._runner.step.model.layers
        )
        macs = tokens * (layers * qkv + sum(earlier))
        macs += sequences * (last + width * model.vocab_size)
        token_bytes = self._runner.step.cache.groups[0][0].nbytes // BLOCK_SIZE
        pairs = tokens * (cached + (new + 1) // 2)
        return {
            "multiply": (sum(size for _, size in self._recording.labels), 2 * macs),
            "attend": (sequences * (cached + new) * token_bytes, 4 * pairs * layers * queries),
        }

    def _expert_work(self, batch: ForwardInput) -> dict[str, tuple[int, int]]:
        """The bytes of the experts that the batch chooses, and the operations of their rows."""
        model, size, macs = self._runner.step.model, 0, 0
        if model.expert_load is None:
            return {}
        model.expert_load.zero_()
        self._runner.run(batch)
        for layer, load in zip(model.layers, model.expert_load, strict=False):
            for weight in [stack.value for stack in layer.mlp.stacks] if load.any() else ():
                size += weight.matrix.nbytes * int(load.count_nonzero()) // len(load)
                macs += int(load.sum()) * _elements(weight)
        print(f"  The chosen experts hold {size / 1e6:,.0f} MB")
        return {"experts": (size, 2 * macs)}


def _dense_weights(mlp: torch.nn.Module) -> int:
    return sum(_elements(part.weight.value) for part in mlp.modules() if isinstance(part, Linear))


def _elements(weight: PackedWeight) -> int:
    return weight.inputs * weight.outputs * (1 + weight.gated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", type=Quantization)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    options = parser.parse_args()
    profiler = Profiler(options.model, options.quantization)
    print(f"{options.model}, {ISA.name}")
    for shape in options.shapes:
        profiler.report(*map(int, shape.split(",")))


if __name__ == "__main__":
    main()
