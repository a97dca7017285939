"""Runs the `onward` command as a user would."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ONWARD = str(Path(sys.executable).with_name("onward"))


def wait_for(condition, seconds=60):
    """The first true value of `condition()`. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.02)
    return value


class Command:
    """`onward ARGUMENTS` in the background, until the `with` block ends."""

    def __init__(self, *arguments, prefix=(), **popen_options):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        command = [*prefix, ONWARD, *map(str, arguments)]
        self.process = subprocess.Popen(
            command, stdout=self._log, stderr=self._log, **popen_options
        )

    def output(self):
        return Path(self._log.name).read_text()

    def wait_for_output(self, pattern):
        def search():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not ended, f"onward ended, saying: {self.output()}"
            return match

        return wait_for(search, 600)  # The first run downloads and compiles.

    def children(self):
        """By title."""
        children = psutil.Process(self.process.pid).children()
        return {" ".join(child.cmdline()).strip(): child for child in children}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._log.close()


class Server(Command):
    """`onward serve MODEL FLAGS` on a free port. Entering the block waits until it is ready."""

    def __init__(self, model, *flags, **options):
        super().__init__("serve", model, "--port", 0, *flags, **options)

    def __enter__(self):
        try:
            self.model, self.url = self.wait_for_output(r"serving (.+) at (\S+)/v1 ").groups()
        except BaseException:
            super().__exit__()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        super().__exit__()

    def complete(self, prompt, *, temperature=0, extra=None, **options):
        return self.client.completions.create(
            model=self.model, prompt=prompt, temperature=temperature, extra_body=extra, **options
        )

    def chat(self, messages, *, temperature=0, extra=None, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(
            model=self.model,
            messages=messages,
            temperature=temperature,
            extra_body=extra,
            **options,
        )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        [value] = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and sample.labels == {"model_name": self.model, **labels}
        ]
        return value
