"""The `onward bench` command. Its libraries load only when it runs, to keep `--help` quick."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Exit, Option

from onward_protocol.errors import OnwardError


class Backend(StrEnum):
    CHAT = "openai-chat"
    COMPLETIONS = "openai"


def _positive(value: float) -> float:
    if not value > 0:
        raise BadParameter("must be above zero")
    return value


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise BadParameter("must be a finite number")
    return value


def _first_key(keys: str | None) -> str | None:
    """The server reads several keys from the same variable."""
    return next(iter((keys or "").split()), None)


DEFAULT_URL = "http://127.0.0.1:8000"
BaseUrl = Annotated[str, Option(help="The server, with or without /v1.")]
ApiKey = Annotated[
    str | None, Option(envvar="ONWARD_API_KEY", callback=_first_key, help="A bearer token.")
]


def bench(
    base_url: BaseUrl = DEFAULT_URL,
    backend: Annotated[
        Backend, Option(help="Chat completions, or plain completions.")
    ] = Backend.CHAT,
    model: Annotated[str | None, Option(show_default="the first that the server lists")] = None,
    api_key: ApiKey = None,
    num_prompts: Annotated[int, Option(min=1, max=1_000_000, help="Requests to measure.")] = 32,
    num_warmups: Annotated[
        int, Option(min=0, max=1_000_000, help="Generated requests to send first, unmeasured.")
    ] = 0,
    max_concurrency: Annotated[
        int | None, Option(min=1, show_default="no limit", help="Requests open at once.")
    ] = None,
    request_rate: Annotated[
        float, Option(callback=_positive, help="Poisson arrivals a second; inf sends at once.")
    ] = math.inf,
    dataset_path: Annotated[
        Path | None, Option(help="Prompts: lines of text, CSV, or JSON such as ShareGPT.")
    ] = None,
    input_len: Annotated[
        int, Option("--input-len", "--random-input-len", min=1, help="Words a generated prompt.")
    ] = 128,
    output_len: Annotated[
        int, Option("--output-len", "--random-output-len", min=1, help="Most tokens a reply.")
    ] = 128,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Ask for replies of exactly --output-len tokens.")
    ] = False,
    temperature: Annotated[float, Option(min=0, callback=_finite, help="0 is greedy.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, callback=_finite, help="1 is off.")] = 1,
    seed: Annotated[
        int | None, Option(min=0, show_default="a new one", help="For prompts and arrivals.")
    ] = None,
    timeout: Annotated[
        float, Option(max=1e6, callback=_positive, help="Seconds allowed for a request.")
    ] = 600,
    metric_percentiles: Annotated[str, Option(help="Percentiles to report.")] = "50,90,99",
    result_filename: Annotated[Path | None, Option(help="Write the figures as JSON here.")] = None,
) -> None:
    """Load-test an OpenAI-style server."""
    import uvloop
    from rich.console import Console
    from rich.progress import Progress

    from onward.cli.bench.client import Server, first_model, run_load
    from onward.cli.bench.dataset import read_prompts
    from onward.cli.bench.prompts import Prompt, as_text, generate_prompts
    from onward.cli.bench.report import print_summary, summarize
    from onward.errors import printable

    percentiles = _percentiles(metric_percentiles)
    if result_filename and not result_filename.parent.is_dir():
        raise OnwardError(f"cannot write {result_filename}: its folder does not exist")
    if seed is None:  # A fixed default would let a second run read the server's prefix cache.
        seed = random.randrange(1 << 31)
    warmups = generate_prompts(num_warmups, input_len, seed + (1 << 31))
    chat = backend is Backend.CHAT
    prompts: Sequence[Prompt]
    if dataset_path:
        prompts = [
            each if chat else as_text(each) for each in read_prompts(dataset_path, num_prompts)
        ]
    else:
        prompts = generate_prompts(num_prompts, input_len, seed)
    server = Server(base_url, api_key, timeout)
    fields: dict[str, Any] = {
        "model": model or uvloop.run(first_model(server)),
        "max_tokens": output_len,
        "temperature": temperature,
        "top_p": top_p,
        **({"ignore_eos": True} if ignore_eos else {}),
    }

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{len(prompts)} requests to {printable(fields['model'])}, seed {seed}")
    uvloop.run(run_load(server, warmups, fields, chat=chat, concurrency=max_concurrency))
    with Progress(refresh_per_second=1, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Requests", total=len(prompts))
        load = run_load(
            server,
            prompts,
            fields,
            chat=chat,
            concurrency=max_concurrency,
            rate=request_rate,
            seed=seed,
            on_done=lambda: bar.advance(task),
        )
        summary = summarize(uvloop.run(load), percentiles)
    print_summary(summary, console)
    if result_filename:
        settings = fields | {
            "backend": backend,
            "seed": seed,
            "max_concurrency": max_concurrency,
            "request_rate": request_rate if math.isfinite(request_rate) else None,
        }
        _write_json(result_filename, {"settings": settings, **asdict(summary)})
    if summary.failed:
        raise Exit(1)


def _percentiles(text: str) -> list[float]:
    try:
        ranks = [float(part) for part in text.split(",")]
    except ValueError:
        ranks = []
    if not ranks or not all(0 <= rank <= 100 for rank in ranks):
        raise OnwardError(f"--metric-percentiles takes numbers from 0 to 100, not {text!r}")
    return ranks


def _write_json(path: Path, content: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(content, indent=2) + "\n")
    except OSError as error:
        raise OnwardError(f"cannot write {path}: {error.strerror}") from None
