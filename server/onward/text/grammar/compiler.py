"""Has grammars built and checked in other processes, where a hostile one harms nobody."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue
from weakref import WeakValueDictionary

from onward.errors import RequestError
from onward.text.answer.form import AnswerForm
from onward_protocol.errors import OnwardError

MAX_SECONDS = 2
MAX_MEMORY = 512 << 20

_CHECKERS = 4
_CHECKERS_PER_TENANT = 2
_COMMAND = [sys.executable, "-P", "-m", "onward.text.grammar.checker"]


class GrammarCompiler:
    """Starts a checker only when none is idle. A checker exits when its input closes."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_CHECKERS, "grammar")
        self._idle: LifoQueue[subprocess.Popen[bytes]] = LifoQueue()
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def compile(self, form: AnswerForm, tenant: str = "") -> bytes:
        """Raises RequestError for a grammar that is invalid, unsatisfiable or too costly."""
        share = self._shares.setdefault(tenant, asyncio.Semaphore(_CHECKERS_PER_TENANT))
        async with share:
            return await asyncio.wrap_future(self._threads.submit(self._compile, form))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            checker = self._idle.get()
            checker.kill()  # Closing its input is not enough, if a fork of ours holds it open.
            checker.communicate()

    def _compile(self, form: AnswerForm) -> bytes:
        checker, reply = self._checker(), b""
        assert checker.stdin
        assert checker.stdout
        with suppress(BrokenPipeError):
            checker.stdin.write(json.dumps(form, default=vars).encode() + b"\n")
            checker.stdin.flush()
            reply = checker.stdout.readline()
        if not reply.endswith(b"\n"):
            checker.communicate()
            raise _explain(checker.returncode, form)
        self._idle.put(checker)
        verdict = json.loads(reply)
        if "grammar" not in verdict:
            raise RequestError(verdict["message"], verdict["param"] or _param(form))
        return str(verdict["grammar"]).encode()

    def _checker(self) -> subprocess.Popen[bytes]:
        with suppress(Empty):
            while (checker := self._idle.get_nowait()).poll() is not None:
                checker.communicate()
            return checker
        # Its errors would quote the request. In a group of its own, it does not see Ctrl-C.
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=nowhere, process_group=0)


def _explain(status: int, form: AnswerForm) -> OnwardError:
    causes: dict[int, str] = {
        -signal.SIGPROF: f"takes more than {MAX_SECONDS} seconds to compile",
        -signal.SIGABRT: f"needs more than {MAX_MEMORY >> 20} MiB to compile",
        -signal.SIGSEGV: "is nested too deeply to compile",
    }
    if status not in causes:
        return OnwardError(f"the grammar checker ended with status {status}")
    return RequestError(f"the grammar {causes[status]}", _param(form))


def _param(form: AnswerForm) -> str:
    return form.constraint.param if form.constraint else "tools"
