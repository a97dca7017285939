"""The examples in docs/guides/python.md run."""

import re
import subprocess
import sys

import pytest

from tests.checkpoints import SMOL_135M, SMOL_360M
from tests.doc_examples import examples, run_example
from tests.launch import ONWARD

PAGE = "docs/guides/python.md"


@pytest.mark.slow
def test_the_script_needs_no_guard_and_no_closing(tmp_path, monkeypatch):
    script = "".join(examples(PAGE, "python")) + "unfinished = llm.stream('Hi'); next(unfinished)"
    (path := tmp_path / "script.py").write_text(script.replace(SMOL_360M, SMOL_135M))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-W", "error", path]
    # The children hold these pipes too, so this returns only once they are gone.
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert result.stdout.count("Paris") >= 2
    assert not re.search("(?i)warning|error|exception|task", result.stderr)
    assert not list(tmp_path.glob("onward-*"))


@pytest.mark.slow
@pytest.mark.parametrize("code", examples(PAGE, "bash"), ids=["generate", "batch"])
def test_command(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_example(code, "bash", {"onward ": f"{ONWARD} ", SMOL_360M: SMOL_135M})
    assert "Paris" in output
    assert "onward: " not in output
