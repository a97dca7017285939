"""The docs say what the server does."""

import re
import subprocess

import pytest

from onward.endpoints.chat import ChatRequest
from onward.endpoints.completions import CompletionRequest
from onward.endpoints.logits import LogitsRequest
from onward.endpoints.tokenize import TokenizeTextRequest
from tests.checkpoints import SMOL_360M
from tests.doc_examples import ROOT, examples, run_example
from tests.launch import ONWARD

PAGE = "docs/reference/server.md"
EXAMPLES = [
    (code, language)
    for page in (PAGE, "docs/reference/api.md", "README.md")
    for language in ("python", "bash")
    for code in examples(page, language)
]


@pytest.mark.parametrize(("code", "language"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(server, code, language):
    here = {"http://127.0.0.1:8000": server.url, SMOL_360M: server.model}
    assert "Paris" in run_example(code, language, here)


def test_request_fields_are_listed():
    pages = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    kinds = (ChatRequest, CompletionRequest, LogitsRequest, TokenizeTextRequest)
    fields = {name for kind in kinds for name in kind.model_fields}
    assert {name for name in fields if not re.search(f'`"?{name}\\b', pages)} == set()


def test_flags_and_metrics_are_listed(server):
    page = (ROOT / PAGE).read_text()
    usage = subprocess.check_output([ONWARD, "serve", "--help"], text=True)
    flags = set(re.findall(r"--[a-z-]+", usage)) - {"--help"}
    metrics = set(re.findall(r"# TYPE (\S+)", server.http.get("/metrics").text))
    assert flags
    assert metrics
    assert {name for name in flags | metrics if f"`{name}" not in page} == set()
