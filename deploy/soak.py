"""Overloads a server with good and bad clients, and checks that it stays level and orderly."""

import asyncio
import random
from collections import Counter
from itertools import takewhile
from time import perf_counter
from typing import Annotated

import psutil
from typer import Option

from harness.clients import EXPECTED, TOKENS, Clients
from harness.own_server import CHILDREN, OwnServer, serve
from harness.script import Model, Seed, ServeFlags, print_table, run
from harness.target import failures
from harness.workloads import mixed_requests
from onward.cli.bench.client import arrival_times

_SAMPLES = 60
_CLOSING_SECONDS = 1
"""For the server to close its end of the last connections."""
_HEADINGS = ("Process", "Least MB, 1st third", "2nd", "3rd", "Descriptors before", "After")


class Usage:
    """One process's memory and descriptors over time."""

    def __init__(self, name: str, process: psutil.Process | None) -> None:
        assert process is not None
        self.name, self._process = name, process
        self._megabytes: list[float] = []
        self._descriptors_before = process.num_fds()

    def sample(self) -> None:
        self._megabytes.append(self._process.memory_info().rss / 1e6)

    def floors(self) -> list[float]:
        """The least memory in each third of the run. A leak raises it; a burst does not."""
        third = _SAMPLES // 3
        return [min(self._megabytes[start : start + third]) for start in range(0, _SAMPLES, third)]

    def descriptors(self) -> tuple[int, int]:
        return self._descriptors_before, self._process.num_fds()

    def problems(self, allowed_megabytes: float) -> list[str]:
        """Queues and caches fill during the first third, so it does not count."""
        (_, middle, last), (before, after) = self.floors(), self.descriptors()
        found = [f"{self.name} kept {after - before} descriptors"] if after > before else []
        if last - middle > allowed_megabytes:
            found.append(f"{self.name} grew by {last - middle:.1f} MB in the last third")
        return found


async def soak(
    model: Model,
    flags: ServeFlags = None,
    seconds: Annotated[float, Option(min=1, help="Time under overload.")] = 1200,
    overload: Annotated[float, Option(min=0.1, help="Good requests, over capacity.")] = 10,
    growth_mb: Annotated[float, Option(min=0, help="Allowed to a process in the last third.")] = 8,
    seed: Seed = 0,
) -> list[str]:
    """Start a server and overload it, with disconnects, stalled readers and bad requests."""
    generator = random.Random(seed)
    async with serve(model, flags or []) as server:
        async with server.target() as target:
            start = perf_counter()
            async with target.kept_busy(mixed_requests(TOKENS, generator), 256) as results:
                await asyncio.sleep(seconds / 40)
            admitted = [result for result in results if not result.found_queue_full]
            capacity = len(admitted) / (perf_counter() - start)
        if problems := failures(admitted) + await server.leftovers():
            return problems
        print(f"Capacity is {capacity:.1f} requests a second", flush=True)
        await asyncio.sleep(_CLOSING_SECONDS)
        usages = [Usage("onward", server.process), *(Usage(c, server.child(c)) for c in CHILDREN)]
        load = _flood(server, overload * capacity, seconds, generator)
        try:
            problems, _ = await asyncio.gather(load, _watch(usages, seconds))
            problems += await _server_errors(server) + await server.leftovers()
            await asyncio.sleep(_CLOSING_SECONDS)
            rows = ([usage.name, *usage.floors(), *usage.descriptors()] for usage in usages)
            print_table(_HEADINGS, rows)
            return problems + [found for usage in usages for found in usage.problems(growth_mb)]
        except psutil.NoSuchProcess:
            return ["a process ended; the log says why"]


async def _server_errors(server: OwnServer) -> list[str]:
    """Including those sent to clients that had left."""
    async with server.target() as target:
        errors = await target.metric("onward:http_responses_total", status="5")
    return [f"the server counted {errors:g} responses with a 5xx status"] if errors else []


async def _watch(usages: list[Usage], seconds: float) -> None:
    start = perf_counter()
    for sample in range(1, _SAMPLES + 1):
        await asyncio.sleep(start + seconds * sample / _SAMPLES - perf_counter())
        for usage in usages:
            usage.sample()


async def _flood(
    server: OwnServer, good_rate: float, seconds: float, generator: random.Random
) -> list[str]:
    outcomes, unhealthy = Counter[str](), list[str]()

    async def visit() -> None:
        outcome = await clients.visit()
        outcomes[outcome] += 1

    async def probe() -> None:
        while perf_counter() < start + seconds:
            if cause := await target.probe("health"):
                unhealthy.append(f"/health failed: {cause}")
            await asyncio.sleep(seconds / _SAMPLES)

    async with (
        server.target() as target,
        Clients(target, generator, longest_wait=seconds / 20) as clients,
        asyncio.TaskGroup() as tasks,
    ):
        rate, start = good_rate / clients.shares[clients.read_all], perf_counter()
        tasks.create_task(probe())
        arrivals = arrival_times(rate, generator.getrandbits(62))
        for arrival in takewhile(lambda _: perf_counter() < start + seconds, arrivals):
            await asyncio.sleep(start + arrival - perf_counter())
            tasks.create_task(visit())
    print_table(["Outcome", "Requests"], outcomes.most_common())
    print(f"Sent {outcomes.total() / seconds:.1f} requests a second, of {rate:.1f} intended")
    unexpected = [outcome for outcome in outcomes.elements() if outcome not in EXPECTED]
    return unhealthy + [f"a request met with {outcome}" for outcome in unexpected]


if __name__ == "__main__":
    run(soak)
