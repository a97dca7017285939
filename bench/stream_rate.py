"""How many tokens a second the server process can stream, with no model in the way.

Run as `python bench/stream_rate.py`. The server is the real one, held to one core. A stand-in for
the scheduler gives each open stream one token a step, at a fixed overall rate.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import uvloop

from onward import cli
from onward_protocol.forward import ForwardOutput
from onward_protocol.requests import (
    TO_SCHEDULER,
    Finish,
    Progress,
    SchedulerConfig,
    SchedulerStats,
    Submit,
)
from onward_protocol.runtime import process
from onward_protocol.transport.client import WorkerClient
from onward_scheduler.service import ServerLink

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stand_in(config: SchedulerConfig) -> None:
    """The worker is only asked for its limits."""
    server, step_seconds = ServerLink(config.server_address), float(os.environ["STEP_SECONDS"])
    server.post(WorkerClient(config.worker_addresses[0], config.transport, timeout=None).info)
    random, left, steps, due = np.random.default_rng(0), {}, 0, 0.0
    while True:
        server.flush()
        while server.socket.poll(0 if left else None):
            message = TO_SCHEDULER.decode(server.socket.recv(), server.socket.recv())
            if isinstance(message, Submit):
                left[message.request_id] = message.sampling.max_tokens
            else:
                left.pop(message.request_id, None)
        time.sleep(max(due - time.monotonic(), 0))
        steps, due = steps + 1, max(due + step_seconds, time.monotonic())
        ids, counts = np.array(list(left), np.int64), np.array(list(left.values()))
        finish = np.where(counts == 1, Finish.LENGTH, Finish.RUNNING).astype(np.uint8)
        output = ForwardOutput(steps, tokens=random.integers(300, 5000, len(ids), np.int32))
        server.update(SchedulerStats(running=len(ids), steps=steps), busy=True)
        server.post(Progress(ids, np.ones(len(ids), np.int32), finish, output))
        left = {request: count - 1 for request, count in left.items() if count > 1}


def serve_with_stand_in() -> None:
    real = process.command

    def command(package, *arguments):
        words = real(package, *arguments)
        if package != "onward_scheduler":
            return words
        return [sys.executable, __file__, "schedule", *words[words.index(package) + 1 :]]

    process.command = command
    cli.main()


class Reader(asyncio.Protocol):
    """Only collects bytes, since the clients may share the server's machine."""

    def __init__(self) -> None:
        self.received, self.closed = bytearray(), asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.received += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def read_stream(port: int, tokens: int) -> bytearray:
    fields = {"messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": tokens}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    transport, reader = await asyncio.get_running_loop().create_connection(
        Reader, "127.0.0.1", port
    )
    transport.write(
        "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    await reader.closed
    return reader.received


async def measure(server: psutil.Process, port: int, connections: int, tokens: int) -> None:
    cpu, wall = sum(server.cpu_times()[:2]), time.monotonic()
    replies = await asyncio.gather(*(read_stream(port, tokens) for _ in range(connections)))
    cpu, wall = sum(server.cpu_times()[:2]) - cpu, time.monotonic() - wall
    if not all(b'"completion_tokens":%d,' % tokens in reply for reply in replies):
        sys.exit("a stream did not deliver all of its tokens")
    total, events = (
        connections * tokens,
        sum(reply.count(b'"delta":{"content"') for reply in replies),
    )
    print(f"{total:,} tokens over {connections} connections, requests included")
    print(f"{total / wall:9,.0f} tokens per second of wall time")
    print(f"{total / cpu:9,.0f} tokens per second of the server's CPU time")
    print(f"{events / cpu:9,.0f} events per second of it")
    print(f"{total / events:9.2f} tokens per event: a server that falls behind joins them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=400, help="for each connection")
    parser.add_argument("--rate", type=float, default=22_000, help="tokens per second, in all")
    options = parser.parse_args()
    command = [sys.executable, __file__, "serve", MODEL, "--port", "0"]
    command += ["--max-queued-requests", str(options.connections)]
    environment = os.environ | {"STEP_SECONDS": str(options.connections / options.rate)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if address := re.search(r":(\d+)/v1 ", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("the server did not start")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            for thread in psutil.Process(server.pid).threads():
                os.sched_setaffinity(thread.id, [max(os.sched_getaffinity(0))])
            port = int(address[1])
            uvloop.run(
                measure(psutil.Process(server.pid), port, options.connections, options.tokens)
            )
        finally:
            server.terminate()


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve_with_stand_in()
    elif sys.argv[1:2] == ["schedule"]:
        del sys.argv[1]
        process.run("onward-stand-in", SchedulerConfig, stand_in)
    else:
        main()
