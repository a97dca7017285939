"""Kills and freezes a server's processes under load, and checks that no client can tell."""

import asyncio
import random
import signal
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from time import perf_counter
from typing import Annotated

import psutil
from typer import Option

from harness.own_server import CHILDREN, OwnServer, serve
from harness.script import Model, Seed, ServeFlags, print_table, run
from harness.target import WAITING, RequestResult, Target, failures, until
from harness.workloads import mixed_requests
from onward_protocol.errors import OnwardError

_SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
_SHARE_DURING_RECOVERY = 0.15
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Fault:
    name: str
    struck: float
    noticed: float
    """When the server had ended both of the replica's processes."""


@dataclass(frozen=True)
class Outage:
    faults: list[Fault]
    """The second, if any, struck a process that was still loading."""
    recovered: float

    def pause(self, results: list[RequestResult]) -> float:
        """The longest that a stream went without a token."""
        middle = (self.faults[-1].noticed + self.recovered) / 2
        return max(result.longest_pause(middle, middle) for result in results)


async def chaos(
    model: Model,
    flags: ServeFlags = None,
    faults: Annotated[int, Option(min=1, help="Kills and freezes.")] = 50,
    streams: Annotated[int, Option(min=1, help="Requests open at once.")] = 32,
    max_tokens: Annotated[int, Option(min=2, help="The longest reply.")] = 128,
    notice_seconds: Annotated[float, Option(min=0, help="Allowed for noticing a freeze.")] = 5,
    seed: Seed = 0,
) -> list[str]:
    """Start a server, kill and freeze its worker and scheduler, and compare every text."""
    generator = random.Random(seed)
    requests = list(islice(mixed_requests(max_tokens, generator), 2 * streams))
    async with serve(model, flags or []) as server, server.target() as target:
        undisturbed = await asyncio.gather(*map(target.ask, requests))
        if problems := failures(undisturbed):
            return problems
        outages = []
        async with target.kept_busy(cycle(requests), streams) as results:
            while faults:
                count = 2 if faults > 1 and generator.random() < _SHARE_DURING_RECOVERY else 1
                await _let_streams_run(target, streams)
                outages.append(await _cause_outage(server, target, count, generator))
                faults -= count
        problems = await server.leftovers()
        restarts = await target.metric("onward:replica_restarts_total")

    lost = failures(results)
    changed = [
        f"{result.request} gave {result.choices}, and undisturbed {expected.choices}"
        for result in results
        if (expected := undisturbed[requests.index(result.request)]).choices != result.choices
        and not result.failure
    ]
    struck = [fault for outage in outages for fault in outage.faults]
    interrupted = sum(any(a.longest_pause(f.noticed, f.noticed) for f in struck) for a in results)
    _print_outages(outages, results)
    print(f"{len(struck)} faults, {restarts:g} restarts, {len(results)} requests")
    print(f"{interrupted} interrupted, {len(lost)} lost, {len(changed)} texts changed")
    if not interrupted:
        problems.append("no fault struck in the middle of a stream, so nothing was shown")
    problems += [
        f"{fault.name} took {fault.noticed - fault.struck:.1f} s to notice"
        for fault in struck
        if fault.noticed - fault.struck > notice_seconds
    ]
    return problems + lost + changed


async def _let_streams_run(target: Target, streams: int) -> None:
    """Or one that is still queued would see two outages as one pause."""

    async def all_admitted() -> bool:
        return not await target.metric(WAITING)

    await target.wait_for_tokens(1)
    with suppress(OnwardError):  # With few slots or a small cache, some always wait.
        await until(all_admitted, 30, "an empty queue")
    await target.wait_for_tokens(3 * streams)


async def _cause_outage(
    server: OwnServer, target: Target, count: int, generator: random.Random
) -> Outage:
    async def replaced() -> bool:
        return all(map(server.child, CHILDREN)) and await target.probe("health") is None

    faults = [await _strike(server, generator) for _ in range(count)]
    await until(replaced, _PATIENCE_SECONDS, f"recovery from {faults[-1].name}")
    return Outage(faults, perf_counter())


async def _strike(server: OwnServer, generator: random.Random) -> Fault:
    title, blow = generator.choice(CHILDREN), generator.choice(_SIGNALS)
    name = f"{blow.name} to {title}"

    async def exists() -> bool:
        return server.child(title) is not None

    async def gone() -> bool:
        return not any(map(_is_alive, replica.values()))

    await until(exists, _PATIENCE_SECONDS, f"a new {title}")
    await asyncio.sleep(generator.random())
    replica = {title: child for title in CHILDREN if (child := server.child(title))}
    replica[title].send_signal(blow)
    struck = perf_counter()
    await until(gone, _PATIENCE_SECONDS, f"the server to notice {name}")
    print(f"{name}: noticed in {perf_counter() - struck:.2f} s", flush=True)
    return Fault(name, struck, perf_counter())


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _print_outages(outages: list[Outage], results: list[RequestResult]) -> None:
    seconds = defaultdict(list)
    for outage in outages:
        first, *others = outage.faults
        noticing = max(fault.noticed - fault.struck for fault in outage.faults)
        name = "One more while loading" if others else first.name
        seconds[name].append((noticing, outage.recovered - first.struck, outage.pause(results)))
    print_table(
        ["Median and most seconds", "Outages", "To notice", "To be healthy", "Pause in a stream"],
        (
            [name, len(rows), *map(_median_and_max, zip(*rows, strict=True))]
            for name, rows in sorted(seconds.items())
        ),
    )


def _median_and_max(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.1f}, {max(values):.1f}"


if __name__ == "__main__":
    run(chaos)
