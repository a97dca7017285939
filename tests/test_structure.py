"""What keeps the code easy to read. The order of imports is held by import-linter."""

import ast
import os
import signal
from collections import defaultdict
from pathlib import Path

import pytest

from tests.checkpoints import SMOL_135M
from tests.doc_examples import ROOT
from tests.launch import Server, wait_for

FOLDERS = ("protocol", "scheduler", "server", "worker")
SOURCES = {file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
KERNELS = ROOT / "worker/onward_worker/kernels/cpu"


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for file in SOURCES:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(file.relative_to(ROOT)))
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


@pytest.mark.slow
def test_a_plain_chat_crosses_at_most_50_files_before_a_kernel(tmp_path):
    path = os.pathsep.join(map(str, [ROOT / "tests/tracer", *(ROOT / f for f in FOLDERS)]))
    with Server(
        SMOL_135M, env=os.environ | {"PYTHONPATH": path, "TRACES": str(tmp_path)}
    ) as server:
        for process in (server.process, *server.children().values()):
            process.send_signal(signal.SIGUSR1)
            wait_for((tmp_path / str(process.pid)).exists)
        list(server.chat("What is the capital of France?", max_tokens=8, stream=True))
        traced = {Path(line) for log in tmp_path.iterdir() for line in log.read_text().splitlines()}
    crossed = {file.relative_to(ROOT) for file in traced & SOURCES if KERNELS not in file.parents}
    assert {file.parts[0] for file in crossed} == set(FOLDERS)
    assert len(crossed) <= 50, sorted(crossed)
