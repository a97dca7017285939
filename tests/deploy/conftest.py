import os
import subprocess
import sys
import tempfile

import pytest

from tests.checkpoints import save_tiny_llama
from tests.doc_examples import ROOT
from tests.launch import Server


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def drafting_server(model):
    """It always drafts, so that every metric moves."""
    with Server(model, "--speculate", 2) as running:
        yield running


@pytest.fixture
def script():
    """Runs a script in deploy/, requires this exit status, and returns its output."""

    def run(name, *arguments, status=0):
        command = [sys.executable, ROOT / "deploy" / name, *" ".join(map(str, arguments)).split()]
        with tempfile.TemporaryDirectory() as logs:
            environment = os.environ | {"TMPDIR": logs}
            result = subprocess.run(command, capture_output=True, text=True, env=environment)
        output = result.stdout + result.stderr
        assert (result.returncode, "Traceback" in output) == (status, False), output
        return output

    return run
