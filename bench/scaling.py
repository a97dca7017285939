"""What a second core gains as a replica or as a tensor rank, and what routing by prefix gains.

Every worker has one thread, pinned to one of two cores. The server, the schedulers and the client
may run on either, in the baseline too.

Usage: python bench/scaling.py [--help]
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Annotated

import psutil
import typer
import uvloop
from conversations import converse
from engines.base import CORES, Running, Setup
from engines.onward_server import Onward
from measurement import Plan, measure
from tokenizers import Tokenizer
from typer import Option
from workloads import WORKLOADS, Texts, deal_prompts

from onward.cli.bench.client import Server
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles

_TWO_REPLICAS = ["--data-parallel-size", "2"]
_PAIRS = {"data": ("batch", _TWO_REPLICAS), "tensor": ("single", ["--tensor-parallel-size", "2"])}
_WHOLE_CACHE = ["--kv-cache-memory-bytes", str(1 << 30)]
_MESSAGE_TOKENS = 200


@dataclass(frozen=True)
class Pinned(Onward):
    round_robin: bool = False

    def command(self) -> list[str]:
        program, *arguments = super().command()
        stand_in = [sys.executable, str(Path(__file__).with_name("round_robin.py"))]
        return [*(stand_in if self.round_robin else [program]), *arguments]

    def environment(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": "1"}

    @contextmanager
    def start(self, arguments: list[str], log: Path) -> Iterator[Running]:
        with super().start(arguments, log) as running:
            for child in psutil.Process(running.pid).children():
                title, _, index = child.cmdline()[0].rpartition("-")
                for thread in child.threads() if title == "onward-worker" else ():
                    os.sched_setaffinity(thread.id, [CORES[int(index)]])
            yield running


def compare_pair(setup: Setup, tokenizer: Tokenizer, kind: str, repeats: int) -> None:
    name, flags = _PAIRS[kind]
    workloads = [WORKLOADS[name]]
    plan = Plan(workloads, deal_prompts(workloads, tokenizer, repeats, seed=0), {"temperature": 0})
    figures = []
    for label, arguments in (("one", []), (kind, flags)):
        result = measure(Pinned(setup, "auto"), arguments, plan, setup.folder / f"{label}.log")
        if result.error:
            raise OnwardError(result.error)
        figures.append(result.scores[name].tokens_per_second)
    one, two = figures
    print(f"{kind} parallel, {name}: {one:.1f} to {two:.1f} tokens/s, {two / one:.2f}x")


def compare_routing(setup: Setup, scripts: list[list[str]], repeats: int) -> None:
    print("|Routing|Mean first token, ms|Tokens/s|Prompt tokens cached|\n|---|---|---|---|")
    for name, round_robin in (("Round robin", True), ("Prefix and load", False)):
        engine = Pinned(setup, "auto", round_robin)
        with engine.start(_TWO_REPLICAS + _WHOLE_CACHE, setup.folder / "routing.log") as running:
            sockets = psutil.Process(running.pid).net_connections("tcp")
            [port] = {socket.laddr[1] for socket in sockets if socket.laddr}
            server = Server(f"http://127.0.0.1:{port}")
            uvloop.run(converse(server, [script[:1] for script in scripts]))
            runs = [uvloop.run(converse(server, scripts)) for _ in range(repeats)]
        first_token, speed, hit_rate = map(median, zip(*runs, strict=True))
        print(f"|{name}|{first_token:.0f}|{speed:.1f}|{hit_rate:.0%}|")


def main(
    model: Annotated[str, Option(help="A hub name or a folder.")] = (
        "HuggingFaceTB/SmolLM2-360M-Instruct"
    ),
    data: Annotated[bool, Option(help="Two replicas against one, on batch.")] = True,
    tensor: Annotated[bool, Option(help="Two tensor ranks against one, on single.")] = True,
    routing: Annotated[bool, Option(help="Prefix routing against round robin.")] = True,
    repeats: Annotated[int, Option(min=1, help="Each figure is their median.")] = 3,
    users: Annotated[int, Option(min=1, help="Conversations at once.")] = 8,
    turns: Annotated[int, Option(min=1, help="In each conversation.")] = 5,
) -> None:
    """On a larger machine, choose two physical cores with taskset."""
    if len(CORES) != 2:
        raise typer.BadParameter(f"this needs two cores, and may use {len(CORES)}: use taskset")
    setup = Setup(Path(tempfile.mkdtemp(prefix="onward-scaling-")), ModelFiles(model))
    tokenizer = Tokenizer.from_file(str(setup.model.require("tokenizer.json")))
    for kind, wanted in (("data", data), ("tensor", tensor)):
        if wanted:
            compare_pair(setup, tokenizer, kind, repeats)
    if routing:
        texts = Texts(tokenizer, seed=0)
        scripts = [
            [texts.passage_with_task(_MESSAGE_TOKENS) for _ in range(turns)] for _ in range(users)
        ]
        compare_routing(setup, scripts, repeats)


if __name__ == "__main__":
    typer.run(main)
