"""A wheel and a git URL each install into a clean environment, which serves from elsewhere."""

import os
import sys
from contextlib import chdir
from pathlib import Path

import httpx
from engines.base import Setup

from checks.base import CONSTRAINTS, ONWARD, ROOT, Verdict, equal, serving

_REQUEST = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


def check(setup: Setup, scratch: Path) -> list[Verdict]:
    expected, verdicts = _reply(setup, ONWARD), []
    os.environ.pop("PYTHONPATH", None)
    setup.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
    [wheel] = scratch.glob("*.whl")
    for name, source in {"wheel": str(wheel), "git": f"git+{ROOT.as_uri()}"}.items():
        programs = scratch / name / "bin"
        setup.run(sys.executable, "-m", "venv", programs.parent)
        setup.run(programs / "pip", "install", "--no-compile", "--constraint", CONSTRAINTS, source)
        with chdir(scratch):
            reply = _reply(setup, str(programs / "onward"))
        verdicts.append(equal(f"Reply, installed from {name}", reply, expected))
    return verdicts


def _reply(setup: Setup, program: str) -> str:
    with serving(setup, program=program) as url, httpx.Client(timeout=60, trust_env=False) as http:
        response = http.post(f"{url}/v1/chat/completions", json=_REQUEST | {"temperature": 0})
    return str(response.raise_for_status().json()["choices"][0]["message"]["content"])
