"""The `onward` command. Heavy imports wait until a command needs them."""

import functools
import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import typer
import uvloop
from typer import Argument, Option

from onward.bench.command import bench
from onward.listener import listen
from onward.replica import ReplicaConfig, ReplicaLost
from onward.supervisor import Supervisor
from onward_protocol import process
from onward_protocol.control import DoctorConfig, LoadFormat, Quantization, Transport, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.forward import MAX_DRAFTS

app = typer.Typer(
    help="A fast inference server whose answers do not change with load.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Its tables cut long flag names short.
    pretty_exceptions_enable=False,
)

_DEFAULT = WorkerConfig(model="", address="")


def _count(description: str) -> Any:
    def check(count: int | None) -> int | None:
        if count is not None and not 0 < count < 2**62:
            raise typer.BadParameter(f"{count} is {'not positive' if count < 1 else 'too large'}")
        return count

    return Option(help=description, callback=check, metavar="N")


def _share(value: float) -> float:
    if not 0 < value <= 1:
        raise typer.BadParameter(f"{value} is not above 0 and at most 1")
    return value


Device = Annotated[str, Option(help="auto, or a platform: cpu, cuda, rocm and others.")]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Deterministic = Annotated[
    bool, Option("--deterministic", help="On a GPU too, answers do not change with load.")
]


def _worker_flags(
    model: Annotated[str, Argument(help="A Hugging Face Hub name, or a folder.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    device: Device = _DEFAULT.device,
    dtype: Dtype = _DEFAULT.dtype,
    quantization: Annotated[
        Quantization | None, Option(help="Smaller, less accurate weights, made at load.")
    ] = None,
    max_model_len: Annotated[int | None, _count("Tokens in a prompt and its answer.")] = None,
    max_num_seqs: Annotated[int, _count("Sequences in one step.")] = _DEFAULT.max_num_seqs,
    max_num_batched_tokens: Annotated[int | None, _count("Tokens in one step.")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _count("Size of the KV cache.")] = None,
    gpu_memory_utilization: Annotated[
        float, Option(help="The share of a GPU's memory to use.", callback=_share)
    ] = _DEFAULT.gpu_memory_utilization,
    load_format: Annotated[
        LoadFormat, Option(help="dummy draws random weights, for timing.")
    ] = _DEFAULT.load_format,
    deterministic: Deterministic = False,
    enforce_eager: Annotated[
        bool, Option("--enforce-eager", help="Launch each kernel from Python, with no graphs.")
    ] = False,
    exact_graph_sizes: Annotated[
        bool, Option("--exact-graph-sizes", help="A graph for every decode size: no padding.")
    ] = False,
) -> None:
    """The flags of every command that loads a model, named after `WorkerConfig`'s fields."""


def _model_command(command: Callable[..., None]) -> None:
    """Registers a command, with the flags above in place of its first parameter."""
    shared = inspect.signature(_worker_flags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        config = replace(_DEFAULT, **{name: flags.pop(name) for name in shared})
        command(config, **flags)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in [*own, *shared.values()]]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app.command()(run)


@_model_command
def serve(
    config: WorkerConfig,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja template, or its file.")] = None,
    transport: Annotated[Transport, Option(help="How batches reach the worker.")] = Transport.SHM,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse work on shared prefixes.")] = True,
    speculate: Annotated[
        str, Option(help="auto, off, or a fixed number of draft tokens.", metavar="MODE")
    ] = "auto",
    draft_model: Annotated[str | None, Option(help="A small model that drafts tokens.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="A key that clients must send. Repeat for more.", envvar="ONWARD_API_KEY"),
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Listen beyond loopback even without a key.")
    ] = False,
    tenant_header: Annotated[
        str | None, Option(help="A gateway's header that divides each key into tenants.")
    ] = None,
    max_queued_requests: Annotated[
        int, Option(help="Sequences that may wait; more get a 429.", min=0, metavar="N")
    ] = 1024,
    drain_seconds: Annotated[
        float, Option(help="How long open requests may go on after a signal.", min=0)
    ] = 30,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    config = replace(config, draft_length=_draft_length(speculate), draft_model=draft_model)
    if draft_model and config.draft_length == 0:
        raise OnwardError("--draft-model has no use with --speculate off")
    keys = tuple(key.strip() for key in api_key or ())
    if not all(keys):
        raise OnwardError("an --api-key is empty")
    if keys and no_auth:
        raise OnwardError("--no-auth contradicts --api-key or ONWARD_API_KEY")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        listen(host, port, may_be_public=bool(keys) or no_auth) as listener,
        Supervisor(ReplicaConfig(config, transport)) as supervisor,
    ):
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The cores are the worker's.
        # These take a second, in which the worker is already loading.
        from onward import serving
        from onward.api.gate import Access
        from onward.startup import ModelOptions

        name, access = served_model_name or config.model, Access(keys, tenant_header)
        options = ModelOptions(name, chat_template, enable_prefix_caching, max_queued_requests)
        uvloop.run(serving.serve(listener, supervisor, options, access, drain_seconds))


@_model_command
def worker(
    config: WorkerConfig,
    bind: Annotated[str, Option(help="ipc://PATH or tcp://127.0.0.1:PORT.", metavar="ADDRESS")],
) -> None:
    """Run a worker alone, to answer ForwardInput batches with logits over ZeroMQ."""
    command = process.command("onward_worker", replace(config, address=bind, standalone=True))
    os.execv(command[0], command)


@app.command()
def doctor(
    device: Device = _DEFAULT.device,
    dtype: Dtype = _DEFAULT.dtype,
    deterministic: Deterministic = False,
) -> None:
    """Check and time every kernel on this device. Fails if one disagrees with the reference."""
    command = process.command("onward_worker.doctor", DoctorConfig(device, dtype, deterministic))
    os.execv(command[0], command)


app.command()(bench)


def _draft_length(speculate: str) -> int | None:
    modes = {"auto": None, "off": 0} | {str(n): n for n in range(1, MAX_DRAFTS + 1)}
    if speculate not in modes:
        raise OnwardError(f"--speculate takes auto, off or 1 to {MAX_DRAFTS}, not {speculate}")
    return modes[speculate]


def _require_utf8(arguments: list[str]) -> None:
    for argument in arguments:
        try:
            argument.encode()
        except UnicodeError:
            shown = os.fsencode(argument).decode(errors="backslashreplace")
            raise OnwardError(f"the argument {shown} is not valid UTF-8") from None


def _log_to_stderr() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("onward")
    handler.setFormatter(logging.Formatter("onward: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


def main() -> None:
    try:
        _require_utf8(sys.argv[1:])
        _log_to_stderr()
        app()
    except OnwardError as error:
        if not (isinstance(error, ReplicaLost) and error.explained):
            process.report(error)
        sys.exit(1)
