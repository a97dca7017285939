"""Has grammars built and checked in other processes, where a hostile one harms nobody."""

import asyncio
import hashlib
import json
import re
import selectors
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue
from weakref import WeakValueDictionary

import psutil

from onward.errors import RequestError
from onward.structured.chat_format import OutputSpec
from onward.structured.repeats import Sets
from onward_protocol.errors import OnwardError

MAX_SECONDS = 2
MAX_MEMORY = 512 << 20

_CHECKERS = 4
_CHECKERS_PER_TENANT = 2
_GRACE_SECONDS = 0.05
"""How long a checker may go on after its request has ended."""
_MAX_IDLE_BYTES = 128 << 20
"""A checker that a grammar has left larger than this is ended."""
_REMEMBERED_BYTES = 16 << 20
_ENTRY_BYTES = 256
_COUNTS_DISTINCT = re.compile('"(?:uniqueItems|minProperties|maxProperties)"')
_COMMAND = [sys.executable, "-P", "-m", "onward.structured.grammar.checker"]


Checker = subprocess.Popen[bytes]


class GrammarCompiler:
    """Starts a checker only when none is idle. A checker exits when its input closes."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_CHECKERS, "grammar")
        self._idle: LifoQueue[Checker] = LifoQueue()
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._recent = OrderedDict[tuple[str, bytes], bytes]()
        """By tenant too, so that time tells nothing of another tenant's grammars."""
        self._recent_bytes = 0

    async def compile(self, spec: OutputSpec, tenant: str = "") -> bytes:
        """Raises RequestError for a grammar that is invalid, unsatisfiable or too costly.

        If it is cancelled, the checking stops.
        """
        return await self._verdict(json.dumps(spec, default=vars), spec, tenant)

    async def sets(self, spec: OutputSpec, tenant: str = "") -> Sets:
        """What the spec's grammar cannot enforce, for a RepeatFilter."""
        question = json.dumps({"sets_in": spec}, default=vars)
        if not _COUNTS_DISTINCT.search(question):
            return {}
        sets: Sets = json.loads(await self._verdict(question, spec, tenant))
        return sets

    async def _verdict(self, question: str, spec: OutputSpec, tenant: str) -> bytes:
        line = question.encode() + b"\n"
        key = tenant, hashlib.sha256(line).digest()
        if key not in self._recent:
            async with self._shares.setdefault(tenant, asyncio.Semaphore(_CHECKERS_PER_TENANT)):
                if key not in self._recent:
                    self._remember(key, await self._check(line, _param(spec)))
        self._recent.move_to_end(key)
        return self._recent[key]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            _end(self._idle.get())

    def _remember(self, key: tuple[str, bytes], grammar: bytes) -> None:
        if key not in self._recent:
            self._recent[key] = grammar
            self._recent_bytes += len(grammar) + _ENTRY_BYTES
        while self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1]) + _ENTRY_BYTES

    async def _check(self, line: bytes, param: str) -> bytes:
        abandoned = threading.Event()
        try:
            future = self._threads.submit(self._ask, line, param, abandoned)
            return await asyncio.wrap_future(future)
        finally:
            abandoned.set()

    def _ask(self, line: bytes, param: str, abandoned: threading.Event) -> bytes:
        checker, reply = self._checker(), b""
        assert checker.stdin
        assert checker.stdout
        with suppress(BrokenPipeError), selectors.DefaultSelector() as selector:
            checker.stdin.write(line)
            checker.stdin.flush()
            selector.register(checker.stdout, selectors.EVENT_READ)
            while not selector.select(_GRACE_SECONDS):
                if abandoned.is_set():
                    checker.kill()
            reply = checker.stdout.readline()
        if not reply.endswith(b"\n"):
            checker.communicate()
            raise _explain(checker.returncode, param)
        if abandoned.is_set() or psutil.Process(checker.pid).memory_info().rss > _MAX_IDLE_BYTES:
            _end(checker)
        else:
            self._idle.put(checker)
        verdict = json.loads(reply)
        if "message" in verdict:
            raise RequestError(verdict["message"], verdict["param"] or param)
        return str(verdict.get("grammar") or verdict["sets"]).encode()

    def _checker(self) -> Checker:
        with suppress(Empty):
            while (checker := self._idle.get_nowait()).poll() is not None:
                checker.communicate()
            return checker
        # Its errors would quote the request. In a group of its own, it does not see Ctrl-C.
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=nowhere, process_group=0)


def _end(checker: Checker) -> None:
    checker.kill()  # Closing its input is not enough, if a fork of ours holds it open.
    checker.communicate()


def _explain(status: int, param: str) -> OnwardError:
    causes: dict[int, str] = {
        -signal.SIGPROF: f"takes more than {MAX_SECONDS} seconds to compile",
        -signal.SIGABRT: f"needs more than {MAX_MEMORY >> 20} MiB to compile",
        -signal.SIGSEGV: "is nested too deeply to compile",
    }
    if status not in causes:
        return OnwardError(f"the grammar checker ended with status {status}")
    return RequestError(f"the grammar {causes[status]}", param)


def _param(spec: OutputSpec) -> str:
    return spec.constraint.param if spec.constraint else "tools"
