"""The ways into onward. Each starts it with these flags, and yields a function that runs a load."""

import asyncio
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvloop
from engines.base import HttpEngine, Setup, spawn
from engines.onward_server import Onward

from onward import LLM
from onward.cli.bench.client import STREAMED, Server, exchange
from onward.cli.bench.stream import FailedRequest, parse_stream
from onward_protocol import ForwardInput, WorkerClient
from onward_protocol.errors import OnwardError
from scenario_suite.inputs import Load, is_chat

Run = Callable[[Load], object]

_ONWARD = str(Path(sys.executable).with_name("onward"))


def http(setup: Setup, flags: list[str]) -> Any:
    return through_http(Onward(setup, "auto"), flags)


@contextmanager
def through_http(engine: HttpEngine, flags: list[str]) -> Iterator[Run]:
    log = engine.setup.folder / f"scenarios-{type(engine).__name__}.log"
    with engine.serve(flags, log) as (_, server, model):
        yield lambda load: uvloop.run(_send(server, model, load))


async def _send(server: Server, model: str, load: Load) -> None:
    slots = asyncio.Semaphore(load.concurrency)
    streams = load.task == "generate" and not load.fields.get("echo")

    async def send(path: str, body: dict[str, Any]) -> None:
        body |= {"model": model, **(STREAMED if streams else {})}
        async with slots:
            reply: Any = await exchange(session, server.url(path), body)
        if isinstance(reply, list) and streams:
            reply = parse_stream(reply)
        if isinstance(reply, FailedRequest):
            raise OnwardError(reply.cause)

    async with server.session() as session:
        await asyncio.gather(*(send(*_request(load, prompt)) for prompt in load.prompts))


def _request(load: Load, prompt: Any) -> tuple[str, dict[str, Any]]:
    if load.task == "embed":
        return "embeddings", {"input": prompt, "encoding_format": "base64"}
    if load.task == "logits":
        return "logits", {"prompt": prompt, "encoding_format": "safetensors", **load.fields}
    if is_chat(prompt):
        return "chat/completions", {"messages": prompt, **load.fields}
    return "completions", {"prompt": prompt, **load.fields}


@contextmanager
def python(setup: Setup, flags: list[str]) -> Iterator[Run]:
    pairs = zip(flags[::2], flags[1::2], strict=True)
    with LLM(setup.model.name, **{name[2:].replace("-", "_"): v for name, v in pairs}) as llm:

        def run(load: Load) -> None:
            if load.task == "embed":
                for texts in load.prompts:
                    llm.embed(texts)
                return
            method = getattr(llm, "chat" if is_chat(load.prompts[0]) else load.task)
            for prompts in load.prompts if load.concurrency == 1 else [load.prompts]:
                method(prompts, **load.fields)

        yield run


@contextmanager
def worker(setup: Setup, flags: list[str]) -> Iterator[Run]:
    with TemporaryDirectory() as folder:
        address = f"ipc://{folder}/worker"
        command = [_ONWARD, "worker", setup.model.name, "--bind", address, *flags]
        with (
            spawn(command, {}, setup.folder / "scenarios-worker.log"),
            WorkerClient(address) as own,
        ):
            size = own.info.block_size
            yield lambda load: own.forward(
                ForwardInput.from_prompts(load.prompts, size, **load.fields)
            )


@contextmanager
def batch_command(setup: Setup, flags: list[str]) -> Iterator[Run]:
    def run(load: Load) -> None:
        with TemporaryDirectory() as folder:
            with (file := Path(folder, "in.jsonl")).open("w") as lines:
                for number, (path, body) in enumerate(_request(load, p) for p in load.prompts):
                    line = {"custom_id": str(number), "method": "POST", "url": f"/v1/{path}"}
                    print(json.dumps(line | {"body": body}), file=lines)
            setup.run(_ONWARD, "batch", setup.model.name, file, "-o", f"{folder}/out", *flags)

    yield run


@contextmanager
def generate_command(setup: Setup, flags: list[str]) -> Iterator[Run]:
    def run(load: Load) -> None:
        [[message]] = load.prompts
        fields = [f"--{name.replace('_', '-')}={value}" for name, value in load.fields.items()]
        setup.run(_ONWARD, "generate", *flags, *fields, "--", setup.model.name, message["content"])

    yield run
