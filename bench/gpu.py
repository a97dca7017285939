"""Runs the GPU tests, then measures onward and transformers on random weights, with no network."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from typing import Annotated

import torch
import typer
from engines.base import HttpEngine, Running, Setup
from gpu_shapes import SHAPES, Load, Shape, ShapeName, word

from onward.cli.bench.report import Summary, summarize
from onward_protocol.control import Quantization
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.doctor import peaks
from onward_worker.kernels import platforms

ROOT = Path(__file__).resolve().parents[1]
ONWARD = [sys.executable, "-c", "from onward.cli import main; main()"]
"""Works from a checkout that is on the path but not installed."""

_TEST_SECONDS = 300
"""For the tests and the doctor together, which leaves the benchmark its time."""
_WORKLOADS = ("single", "prefill", "batch")
_WAVES = 3
_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Figures:
    single: float
    """Tokens a second, as are the next two."""
    prefill: float
    batch: float
    idle: float | None
    """The share of the batch workload in which no kernel ran."""


class DummyServer(HttpEngine):
    def install(self) -> str:
        return "this checkout"

    def command(self) -> list[str]:
        model = str(self.setup.model.folder)
        # Random weights repeat themselves, which would flatter drafts.
        flags = ["--load-format", "dummy", "--dtype", self.format, "--speculate", "off"]
        return [*ONWARD, "serve", model, *flags]


def main(
    shape_name: Annotated[ShapeName, typer.Option("--shape")] = ShapeName.LLAMA_8B,
    tests: Annotated[bool, typer.Option(help="Run the tests and the doctor first.")] = True,
    seconds: Annotated[int, typer.Option(help="transformers is stopped at this age.")] = 465,
    quantization: Annotated[
        list[Quantization] | None, typer.Option(help="Measure this too. It may be repeated.")
    ] = None,
    result_filename: Annotated[Path | None, typer.Option(help="Write JSON here.")] = None,
) -> None:
    started, shape, platform = time.monotonic(), SHAPES[shape_name], platforms.detect()
    if not platform.is_accelerator and shape_name is not ShapeName.TINY:
        raise SystemExit("No GPU was found. --shape tiny rehearses the run on a CPU.")
    passed = _run_tests() if tests else True
    limits = peaks.measure(platform, torch.bfloat16)
    if platform.is_accelerator:
        platform.runtime.empty_cache()
    with tempfile.TemporaryDirectory() as name:
        folder = shape.save(Path(name))
        default = _measure(folder, shape, platform, [])
        deterministic = _measure(folder, shape, platform, ["--deterministic"])
        quantized = {
            str(kind): _measure(folder, shape, platform, ["--quantization", kind])
            for kind in quantization or ()
        }
        left = seconds - (time.monotonic() - started)
        peer = _measure_transformers(folder, shape_name, platform, left)
    _print_report(shape, limits, default, deterministic, peer)
    _print_quantized(default, quantized)
    print(f"\nOn {platform.name}, in {time.monotonic() - started:.0f} s.")
    if result_filename:
        results = {"default": asdict(default), "deterministic": asdict(deterministic)}
        results |= {kind: asdict(figures) for kind, figures in quantized.items()}
        results |= {"transformers": peer, "peaks": limits._asdict()}
        result_filename.write_text(json.dumps(results, indent=2) + "\n")
    if not passed:
        raise SystemExit("The tests or the doctor failed; see above.")


def _run_tests() -> bool:
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--ignore=tests/worker/triton/test_compilation.py",
    ]
    # Kernel tests mostly wait for the compiler. The others measure memory, so they run alone.
    commands = (
        [*pytest, "tests/worker/triton", *(["-n", "8"] if find_spec("xdist") else [])],
        [*pytest, "tests/worker/platforms/test_on_gpu.py"],
        [*ONWARD, "doctor"],
    )
    deadline = time.monotonic() + _TEST_SECONDS
    try:
        statuses = [
            subprocess.run(command, cwd=ROOT, timeout=deadline - time.monotonic()).returncode
            for command in commands
        ]
    except subprocess.TimeoutExpired as error:
        print(f"\nThe tests were stopped after {_TEST_SECONDS} s, in: {' '.join(error.cmd)}")
        return False
    return not any(statuses)


def _measure(folder: Path, shape: Shape, platform: platforms.Platform, flags: list[str]) -> Figures:
    server, log = DummyServer(Setup(folder, ModelFiles(str(folder))), "bfloat16"), folder / "log"
    context = ["--max-model-len", str(2 * shape.prefill.prompt_tokens)]
    try:
        with server.start([*context, *flags], log) as running:
            _send(running, shape, shape.batch._replace(new_tokens=8))
            single = [_send(running, shape, shape.single).output_throughput for _ in range(3)]
            prefill = [_send(running, shape, shape.prefill).input_throughput for _ in range(3)]
            batch, idle = _under_load(running, shape, platform)
    except OnwardError as error:
        raise SystemExit(f"{log.read_text()}\n{error}") from None
    figures = Figures(median(single), median(prefill), batch.output_throughput, idle)
    rates = (f"{name} {getattr(figures, name):,.1f}" for name in _WORKLOADS)
    print(" ".join(["onward", *flags]), *rates, sep=", ", end=" tokens/s\n", flush=True)
    return figures


def _send(running: Running, shape: Shape, load: Load, waves: int = 1) -> Summary:
    vocabulary = range(shape.config["vocab_size"])
    prompts = [
        " ".join(map(word, random.choices(vocabulary, k=load.prompt_tokens)))
        for _ in range(waves * load.streams)
    ]
    fields = {"max_tokens": load.new_tokens, "temperature": 0, "ignore_eos": True}
    summary = summarize(running.load(prompts, fields, load.streams))
    if summary.failed:
        raise OnwardError(f"requests failed: {summary.failures}")
    return summary


def _under_load(
    running: Running, shape: Shape, platform: platforms.Platform
) -> tuple[Summary, float | None]:
    busy: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(_send, running, shape, shape.batch, _WAVES)
        try:
            while wait([sending], timeout=_SAMPLE_SECONDS).not_done:
                busy.append(platform.runtime.utilization())
        except (AttributeError, ImportError, RuntimeError) as error:
            print(f"Idle time is not measured: {error}")
    # The driver averages over up to a second, and the client is alone at both ends of the run.
    edge = int(1.5 / _SAMPLE_SECONDS)
    steady = busy[edge:-edge]
    return sending.result(), 1 - mean(steady) / 100 if steady else None


def _measure_transformers(
    folder: Path, shape: ShapeName, platform: platforms.Platform, seconds: float
) -> dict[str, dict[str, float]]:
    """Tokens a second by workload and mode, for the modes that finish in time."""
    script, results = ROOT / "bench/gpu_transformers.py", folder / "transformers.json"
    results.write_text("{}")
    try:
        command = [sys.executable, script, folder, shape, platform.device_type, results]
        subprocess.run(command, timeout=max(seconds, 1), env=os.environ | {"HF_HUB_OFFLINE": "1"})
    except subprocess.TimeoutExpired:
        print("transformers ran out of time, so its fastest mode may be missing: raise --seconds.")
    return json.loads(results.read_text())


def _print_report(
    shape: Shape,
    limits: peaks.Peaks,
    default: Figures,
    deterministic: Figures,
    peer: dict[str, dict[str, float]],
) -> None:
    bandwidth = default.single * shape.decode_bytes() / limits.bytes_per_second
    prompts = default.prefill / shape.prefill.prompt_tokens
    arithmetic = prompts * shape.prefill_operations() / limits.operations_per_second
    idle = "not measured" if default.idle is None else f"{default.idle:.1%}"
    notes = {
        "single": f"{bandwidth:.0%} of {limits.bytes_per_second / 1e9:,.0f} GB/s",
        "prefill": f"{arithmetic:.0%} of {limits.operations_per_second / 1e9:,.0f} GFLOP/s",
        "batch": f"device idle: {idle}",
    }
    print("\n|Workload|Tokens/s|Against the device|With --deterministic|Against transformers|")
    print("|---|---|---|---|---|")
    for name, note in notes.items():
        rate, modes = getattr(default, name), peer.get(name, {})
        best = max(modes, key=modes.__getitem__, default=None)
        ahead = f"{rate / modes[best]:.2f}x ({best})" if best else "not measured"
        print(f"|{name}|{rate:,.1f}|{note}|{getattr(deterministic, name) / rate:.2f}x|{ahead}|")


def _print_quantized(default: Figures, quantized: dict[str, Figures]) -> None:
    if quantized:
        print(f"\n|Against bfloat16|{'|'.join(_WORKLOADS)}|\n|---|---|---|---|")
    for kind, figures in quantized.items():
        ratios = (f"{getattr(figures, name) / getattr(default, name):.2f}x" for name in _WORKLOADS)
        print(f"|--quantization {kind}|{'|'.join(ratios)}|")


if __name__ == "__main__":
    typer.run(main)
