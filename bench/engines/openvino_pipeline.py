"""OpenVINO GenAI, timed inside its own process, so it pays nothing for HTTP."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.base import HUGE_PAGES, Engine, Running, spawn
from onward.bench.client import Run
from onward.bench.stream import Reply
from onward_protocol.errors import OnwardError

VERSION = "2026.4.1.0"


class OpenVino(Engine):
    def install(self) -> str:
        self._model()
        return f"GenAI {VERSION}"

    def arguments(self, workload: str) -> list[str]:
        return ["cache_size=1", "enable_prefix_caching=1", "max_num_batched_tokens=1200"]

    @contextmanager
    def start(self, arguments: list[str], log: Path) -> Iterator[Running]:
        driver = Path(__file__).with_name("openvino_driver.py")
        command = [str(self._program("python")), "-P", str(driver), str(self._model()), *arguments]
        with spawn(command, HUGE_PAGES, log, piped=True) as process:

            def answer() -> Any:
                assert process.stdout
                line = process.stdout.readline()
                if not line:
                    raise OnwardError(f"the pipeline ended; see {log}")
                return json.loads(line)

            def load(prompts: list[str], fields: dict[str, Any], concurrency: int) -> Run:
                print(json.dumps([prompts, fields, concurrency]), file=process.stdin, flush=True)
                seconds, replies = answer()
                return Run(seconds, [Reply(**reply) for reply in replies])

            answer()
            yield Running(process.pid, load)

    def _model(self) -> Path:
        def export(path: Path) -> None:
            self.setup.run(
                *(self._program("optimum-cli"), "export", "openvino"),
                *("--model", self.setup.checkpoint(), "--task", "text-generation-with-past"),
                *("--weight-format", self.format, path),
            )

        return self.setup.converted(f"openvino-{self.format}", export)

    def _program(self, name: str) -> Path:
        return self.setup.installed("ov", self._install) / "bin" / name

    def _install(self, folder: Path) -> None:
        pip = folder / "bin" / "pip"
        self.setup.run(sys.executable, "-m", "venv", folder)
        self.setup.run(pip, "install", f"openvino-genai=={VERSION}", "optimum-intel[openvino]")
        # torchvision can break the export, and without its telemetry package it reports no usage.
        self.setup.run(pip, "uninstall", "-y", "torchvision", "openvino-telemetry")
