"""OpenVINO GenAI, timed inside its own process, so it pays nothing for HTTP."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.base import Engine, Running, drive
from onward.cli.bench.client import LoadResult
from onward.cli.bench.stream import CompletedRequest

VERSION = "2026.4.1.0"


class OpenVino(Engine):
    def install(self) -> str:
        self._model()
        return f"GenAI {VERSION}"

    def arguments(self, workload: str) -> list[str]:
        return ["cache_size=1", "enable_prefix_caching=1", "max_num_batched_tokens=1200"]

    @contextmanager
    def drive(self, arguments: list[str], log: Path) -> Iterator[tuple[int, Callable[..., Any]]]:
        driver = Path(__file__).with_name("openvino_driver.py")
        command = [self._program("python"), "-P", driver, self._model(), *arguments]
        with drive(command, log) as (pid, ask):
            ask([], {}, 1)  # It answers once it has loaded.
            yield pid, ask

    @contextmanager
    def start(self, arguments: list[str], log: Path) -> Iterator[Running]:
        with self.drive(arguments, log) as (pid, ask):

            def load(prompts: list[str], fields: dict[str, Any], concurrency: int) -> LoadResult:
                chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
                seconds, replies = ask(chats, fields, concurrency)
                return LoadResult(seconds, [CompletedRequest(**reply) for reply in replies])

            yield Running(pid, load)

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
