"""Times each feature at two sizes, beside its peers."""

import json
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from time import perf_counter, sleep
from typing import Annotated

import psutil
from compare import DEFAULT_FOLDER, processor_name
from engines.base import Setup
from entry import run_command
from scenario_suite.inputs import Inputs, Load, model_files
from scenario_suite.interfaces import Run
from scenario_suite.table import OPENVINO, SCENARIOS, VLLM, Contender
from typer import Argument, Option

from onward_protocol.errors import OnwardError

_SETTLE_SECONDS = 0.1
"""For the last load's threads to stop spinning."""
_ROLES = {"onward-worker": "worker", "onward-scheduler": "scheduler", "onward serve": "server"}


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    """At each size."""
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    """Of each process that outlived the larger load. `LLM` is part of the caller."""
    error: str = ""


class Stopwatch(ExitStack):
    """Times loads on one model, and keeps each engine running for the next scenario."""

    def __init__(self, setup: Setup, seed: int) -> None:
        super().__init__()
        self._setup, self._seed = setup, seed
        self._running: dict[tuple[object, str], Run] = {}

    def measure(self, name: str, contender: Contender) -> Timing:
        scenario, timing = SCENARIOS[name], Timing()
        warm_up = [] if contender.is_cold else scenario.sizes[:1]
        # Contenders get the same inputs, but for one that may share an engine and its cache.
        inputs = Inputs(f"{self._seed} {name} {contender is scenario.limit}")
        try:
            for size in (*warm_up, *scenario.sizes):
                seconds, timing.cpu_seconds = self._time(contender, scenario.load(inputs, size))
                timing.seconds.append(seconds)
            del timing.seconds[: len(warm_up)]
        except OnwardError as error:
            timing = Timing(error=str(error))
        print(f"{name}, {contender.name}: {timing}", file=sys.stderr)
        return timing

    def _time(self, contender: Contender, load: Load) -> tuple[float, dict[str, float]]:
        if contender.fields:
            load = replace(
                load, fields={k: v for k, v in load.fields.items() if k in contender.fields}
            )
        engine = contender.start(self._setup, contender.flags.split())
        key = contender.start, contender.flags
        if not contender.is_cold and key not in self._running:
            self._running[key] = self.enter_context(engine)
        if load.earlier:
            self._running[key](load.earlier)
        sleep(_SETTLE_SECONDS)
        with ExitStack() as own:
            before, start = _cpu_seconds(), perf_counter()
            (own.enter_context(engine) if contender.is_cold else self._running[key])(load)
            seconds, used = perf_counter() - start, _cpu_seconds() - before
        return round(seconds, 4), {role: round(cpu, 2) for role, cpu in used.items()}


def _cpu_seconds() -> Counter[str]:
    caller = psutil.Process()
    seconds = Counter({"caller": sum(caller.cpu_times()[:2])})
    for child in caller.children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(child.cmdline())
            role = next((role for word, role in _ROLES.items() if word in command), "other")
            seconds[role] += sum(child.cpu_times()[:2])
    return seconds


def scenarios(
    scenarios: Annotated[list[str] | None, Argument(help=f"From: {', '.join(SCENARIOS)}.")] = None,
    only: Annotated[str, Option(help="Interfaces and peers to keep, such as HTTP,OpenVINO.")] = "",
    vllm: Annotated[bool, Option("--vllm", help="Add vLLM wherever OpenVINO runs.")] = False,
    seed: Annotated[int, Option(help="Chooses the inputs.")] = 0,
    peers_dir: Annotated[Path, Option(help="Holds peers, models and logs.")] = DEFAULT_FOLDER,
    output: Annotated[Path | None, Option(show_default="scenarios.json in --peers-dir")] = None,
) -> None:
    """Time each feature at a usual size and at ten times that, beside its peers."""
    if unknown := set(scenarios or ()) - SCENARIOS.keys():
        raise OnwardError(f"{min(unknown)!r} is not one of {', '.join(SCENARIOS)}")
    folder = peers_dir.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Timing]] = {}
    chosen = [name for name in SCENARIOS if not scenarios or name in scenarios]
    for model, names in groupby(chosen, lambda name: SCENARIOS[name].model):
        with Stopwatch(Setup(folder, model_files(model, folder)), seed) as stopwatch:
            for name in names:
                scenario = SCENARIOS[name]
                everyone = [*scenario.interfaces, *scenario.peers, *filter(None, [scenario.limit])]
                everyone += [VLLM] * (vllm and OPENVINO in scenario.peers)
                kept = [one for one in everyone if not only or one.name in only.split(",")]
                results[name] = {one.name: stopwatch.measure(name, one) for one in kept}
    processor = processor_name()
    print(f"Seconds on {processor}.\n\n{markdown_table(results)}")
    figures = {name: {who: asdict(t) for who, t in each.items()} for name, each in results.items()}
    report = {"processor": processor, "seed": seed, "scenarios": figures}
    (output or folder / "scenarios.json").write_text(json.dumps(report, indent=2) + "\n")
    if failed := [name for name, each in results.items() if any(t.error for t in each.values())]:
        raise OnwardError(f"something failed in {', '.join(failed)}")


def markdown_table(results: dict[str, dict[str, Timing]]) -> str:
    """Ratios are of speed, at the smaller size and the larger: above 1, onward is the faster."""
    heads = ["Scenario", "N", "Through", "Seconds", "Growth", "Work's growth"]
    heads += ["Fastest peer", "Its seconds", "Speed against it", "Against no feature"]
    rows = [heads, ["---"] * len(heads)]
    for name, timings in results.items():
        scenario, times = (
            SCENARIOS[name],
            {who: t.seconds for who, t in timings.items() if t.seconds},
        )
        peers = [peer.name for peer in (*scenario.peers, VLLM) if peer.name in times]
        peer = min(peers, key=lambda who: times[who][1], default="")
        best = [min(times[who][size] for who in peers) for size in (0, 1)] if peers else []
        plain = times.get(scenario.limit.name, []) if scenario.limit else []
        small, large = scenario.sizes
        title = [f"**{name}**: {scenario.about}", f"{small:,} / {large:,}"]
        for who in (one.name for one in scenario.interfaces if one.name in times):
            ours = times[who]
            growth = [
                f"{ours[1] / ours[0]:.1f}",
                f"{scenario.work(large) / scenario.work(small):.1f}",
            ]
            against = [_ratios(best, ours), _ratios(plain, ours)]
            rows.append([*title, who, _pair(ours), *growth, peer, _pair(best), *against])
            title = ["", ""]
    return "\n".join(f"|{'|'.join(row)}|" for row in rows)


def _pair(seconds: list[float]) -> str:
    return " / ".join(f"{value:.3g}" for value in seconds)


def _ratios(theirs: list[float], ours: list[float]) -> str:
    return " / ".join(f"{their / our:.2f}x" for their, our in zip(theirs, ours, strict=False))


if __name__ == "__main__":
    run_command(scenarios)
