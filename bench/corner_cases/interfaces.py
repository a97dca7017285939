"""The ways into onward. Each starts it with these flags, and yields a function that runs a job."""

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

from corner_cases.jobs import Job, is_chat
from onward import LLM
from onward.cli.bench.client import STREAMED, Server, exchange
from onward.cli.bench.stream import Failure, parse_stream
from onward_protocol import ForwardInput, WorkerClient
from onward_protocol.errors import OnwardError

Run = Callable[[Job], object]

_ONWARD = str(Path(sys.executable).with_name("onward"))


def http(setup: Setup, flags: list[str]) -> Any:
    return through_http(Onward(setup, "auto"), flags)


@contextmanager
def through_http(engine: HttpEngine, flags: list[str]) -> Iterator[Run]:
    log = engine.setup.folder / f"corners-{type(engine).__name__}.log"
    with engine.serve(flags, log) as (_, server, model):
        yield lambda job: uvloop.run(_send(server, model, job))


async def _send(server: Server, model: str, job: Job) -> None:
    places = asyncio.Semaphore(job.concurrency)
    streams = job.task == "generate" and not job.fields.get("echo")

    async def send(path: str, body: dict[str, Any]) -> None:
        body |= {"model": model, **(STREAMED if streams else {})}
        async with places:
            reply: Any = await exchange(session, server.url(path), body)
        if isinstance(reply, list) and streams:
            reply = parse_stream(reply)
        if isinstance(reply, Failure):
            raise OnwardError(reply.cause)

    async with server.session() as session:
        await asyncio.gather(*(send(*_request(job, prompt)) for prompt in job.prompts))


def _request(job: Job, prompt: Any) -> tuple[str, dict[str, Any]]:
    if job.task == "embed":
        return "embeddings", {"input": prompt, "encoding_format": "base64"}
    if job.task == "logits":
        return "logits", {"prompt": prompt, "encoding_format": "safetensors", **job.fields}
    if is_chat(prompt):
        return "chat/completions", {"messages": prompt, **job.fields}
    return "completions", {"prompt": prompt, **job.fields}


@contextmanager
def python(setup: Setup, flags: list[str]) -> Iterator[Run]:
    pairs = zip(flags[::2], flags[1::2], strict=True)
    with LLM(setup.model.name, **{name[2:].replace("-", "_"): v for name, v in pairs}) as llm:

        def run(job: Job) -> None:
            if job.task == "embed":
                for texts in job.prompts:
                    llm.embed(texts)
                return
            method = getattr(llm, "chat" if is_chat(job.prompts[0]) else job.task)
            for prompts in job.prompts if job.concurrency == 1 else [job.prompts]:
                method(prompts, **job.fields)

        yield run


@contextmanager
def worker(setup: Setup, flags: list[str]) -> Iterator[Run]:
    with TemporaryDirectory() as folder:
        address = f"ipc://{folder}/worker"
        command = [_ONWARD, "worker", setup.model.name, "--bind", address, *flags]
        with spawn(command, {}, setup.folder / "corners-worker.log"), WorkerClient(address) as own:
            size = own.info.block_size
            yield lambda job: own.forward(
                ForwardInput.from_prompts(job.prompts, size, **job.fields)
            )


@contextmanager
def batch_command(setup: Setup, flags: list[str]) -> Iterator[Run]:
    def run(job: Job) -> None:
        with TemporaryDirectory() as folder:
            with (file := Path(folder, "in.jsonl")).open("w") as lines:
                for number, (path, body) in enumerate(_request(job, p) for p in job.prompts):
                    line = {"custom_id": str(number), "method": "POST", "url": f"/v1/{path}"}
                    print(json.dumps(line | {"body": body}), file=lines)
            setup.run(_ONWARD, "batch", setup.model.name, file, "-o", f"{folder}/out", *flags)

    yield run


@contextmanager
def generate_command(setup: Setup, flags: list[str]) -> Iterator[Run]:
    def run(job: Job) -> None:
        [[message]] = job.prompts
        fields = [f"--{name.replace('_', '-')}={value}" for name, value in job.fields.items()]
        setup.run(_ONWARD, "generate", *flags, *fields, "--", setup.model.name, message["content"])

    yield run
