"""`onward worker` and `onward doctor`, which hand the process over to the worker's package."""

import os
from dataclasses import replace
from typing import Annotated

from typer import Option

from onward.options import Deterministic, Device, Dtype, WorkerOptions
from onward_protocol.control import DoctorConfig
from onward_protocol.runtime import process
from onward_protocol.transport.curve import KEY_VARIABLE


def worker(
    bind: Annotated[
        str,
        Option(
            help=f"ipc://PATH or tcp://HOST:PORT. Beyond loopback, set {KEY_VARIABLE}.",
            metavar="ADDRESS",
        ),
    ],
    options: WorkerOptions,
) -> None:
    """Run a worker alone, to answer ForwardInput batches with logits over ZeroMQ."""
    _become("onward_worker", replace(options.worker_config(), address=bind, standalone=True))


def doctor(
    device: Device = WorkerOptions.device,
    dtype: Dtype = WorkerOptions.dtype,
    deterministic: Deterministic = False,
) -> None:
    """Check and time every kernel on this device. Fails if one disagrees with the reference."""
    _become("onward_worker.doctor", DoctorConfig(device, dtype, deterministic))


def _become(package: str, config: object) -> None:
    command = process.command(package, config)
    os.execv(command[0], command)
