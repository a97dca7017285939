"""The worker process."""

import os

from onward_protocol import process
from onward_protocol.control import WorkerConfig


def sleep_when_idle() -> None:
    """Call before torch loads. OpenMP's idle threads would otherwise spin on the kernels' cores."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def main(config: WorkerConfig) -> None:
    sleep_when_idle()
    from onward_worker.service import serve

    serve(config)


if __name__ == "__main__":
    process.run("onward-worker-0", WorkerConfig, main)
