"""The server's checkers: a grammar is checked once, and no longer than its request lasts."""

import asyncio
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from onward.structured.chat_format import Constraint, OutputSpec
from onward.structured.grammar import compiler
from onward.structured.grammar.compiler import GrammarCompiler

STUCK = "import sys, time; sys.stdin.readline(); time.sleep(600)"


def spec(pattern):
    return OutputSpec(constraint=Constraint("regex", pattern, "field"))


@pytest.fixture
def watched():
    """A compiler, and the checker of each grammar that it has had checked."""
    with closing(GrammarCompiler()) as grammars:
        used, find = [], grammars._checker
        grammars._checker = lambda: used.append(checker := find()) or checker
        yield grammars, used


def test_many_requests_for_one_grammar_share_its_check_within_a_tenant(watched):
    grammars, used = watched

    async def ask(tenant, count):
        return await asyncio.gather(*(grammars.compile(spec("a+"), tenant) for _ in range(count)))

    assert len(set(asyncio.run(ask("one", 50)))) == 1
    assert len(used) == compiler._CHECKERS_PER_TENANT
    asyncio.run(ask("another", 1))
    assert len(used) == compiler._CHECKERS_PER_TENANT + 1


def test_abandoned_checks_do_not_hold_the_checkers(watched, monkeypatch):
    grammars, used = watched

    async def abandon_some_and_ask():
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "_COMMAND", [sys.executable, "-c", STUCK])
            for count in range(compiler._CHECKERS + 1):
                task = asyncio.create_task(grammars.compile(spec("a+")))
                while len(used) == count:
                    await asyncio.sleep(0.01)
                task.cancel()
        return await grammars.compile(spec("b+"), "another")

    assert b"b+" in asyncio.run(asyncio.wait_for(abandon_some_and_ask(), 60))
    assert {checker.wait(60) for checker in used[:-1]} == {-signal.SIGKILL}


def test_a_checker_that_has_grown_is_not_kept(watched, monkeypatch):
    grammars, used = watched
    monkeypatch.setattr(compiler, "_MAX_IDLE_BYTES", 0)
    assert b"a+" in asyncio.run(grammars.compile(spec("a+")))
    assert used[0].poll() is not None


def test_a_checker_loads_no_tokenizer_or_template():
    code = "import sys, onward.structured.grammar.checker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "pydantic", "tokenizers", "transformers"} & set(modules)
