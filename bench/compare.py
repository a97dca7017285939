"""Runs onward and its peers side by side. docs/performance.md describes the method."""

import json
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from engines.base import CORES, Engine, Setup
from engines.llama_cpp import LlamaCpp
from engines.onward_server import Onward
from engines.openvino_pipeline import OpenVino
from engines.vllm_cpu import Vllm
from entry import run_command
from measurement import Plan, Result, measure
from tokenizers import Tokenizer
from typer import Option
from workloads import WORKLOADS, deal_prompts

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles

Formats = dict[str, tuple[type[Engine], str]]

UNQUANTIZED: Formats = {
    "llama.cpp-f16": (LlamaCpp, "f16"),
    "llama.cpp-bf16": (LlamaCpp, "bf16"),
    "openvino-fp16": (OpenVino, "fp16"),
    "vllm-bfloat16": (Vllm, "bfloat16"),
    "vllm-float32": (Vllm, "float32"),
}
QUANTIZED: Formats = {
    "llama.cpp-q8_0": (LlamaCpp, "q8_0"),
    "llama.cpp-q4_0": (LlamaCpp, "q4_0"),
    "llama.cpp-q4_k_m": (LlamaCpp, "q4_k_m"),
    "openvino-int8": (OpenVino, "int8"),
}
ENGINES: Formats = {"onward": (Onward, "auto"), **UNQUANTIZED, **QUANTIZED}
DEFAULT_ENGINES = "onward,llama.cpp-f16,llama.cpp-bf16,openvino-fp16,vllm-bfloat16"
DEFAULT_FOLDER = Path.home() / ".cache" / "onward" / "peers"


def compare(
    model: Annotated[str, Option(help="A hub name or a folder.")] = (
        "HuggingFaceTB/SmolLM2-360M-Instruct"
    ),
    engines: Annotated[str, Option(help=f"From: {', '.join(ENGINES)}.")] = DEFAULT_ENGINES,
    workloads: Annotated[str, Option(help=f"From: {', '.join(WORKLOADS)}.")] = (
        "single,batch,prefill"
    ),
    repeats: Annotated[int, Option(min=1, help="The figure is their median.")] = 3,
    seed: Annotated[int, Option(help="Chooses the prompts.")] = 0,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="1 is off.")] = 1,
    onward_args: Annotated[str, Option(help="More arguments for `onward serve`.")] = "",
    gguf: Annotated[str, Option(help="onward serves the GGUF file of this type: q4_k_m.")] = "",
    peer_args: Annotated[str, Option(help="More arguments for each chosen peer.")] = "",
    peers_dir: Annotated[Path, Option(help="Holds peers, models and logs.")] = DEFAULT_FOLDER,
    output: Annotated[Path | None, Option(show_default="results.json in --peers-dir")] = None,
    install_only: Annotated[bool, Option("--install-only", help="Measure nothing.")] = False,
) -> None:
    """Run onward and its peers side by side."""
    names = _chosen(engines, ENGINES)
    chosen_workloads = [WORKLOADS[name] for name in _chosen(workloads, WORKLOADS)]
    setup = Setup(peers_dir.resolve(), ModelFiles(model))
    output = output or setup.folder / "results.json"
    for folder in (setup.folder, output.parent):
        folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer.from_file(str(setup.model.require("tokenizer.json")))
    prompts = deal_prompts(chosen_workloads, tokenizer, repeats, seed)
    plan = Plan(chosen_workloads, prompts, {"temperature": temperature, "top_p": top_p})
    formats = ENGINES | {"onward": (Onward, gguf or "auto")}
    contenders = {name: formats[name][0](setup, formats[name][1]) for name in names}
    versions = {name: engine.install() for name, engine in contenders.items()}
    if install_only:
        return

    results = {}
    for name, engine in contenders.items():
        arguments = shlex.split(onward_args if name == "onward" else peer_args)
        results[name] = measure(engine, arguments, plan, setup.folder / f"{name}.log")
    processor = processor_name()
    print(f"{model} on {processor}. Tokens a second, median of {repeats}.\n")
    print(markdown_table(results, list(prompts)))
    record = {
        "model": model,
        "processor": processor,
        "seed": seed,
        **plan.sampling,
        "engines": {name: {"version": versions[name], **asdict(results[name])} for name in names},
        "prompts": prompts,
    }
    output.write_text(json.dumps(record, indent=2) + "\n")
    print(f"Wrote {output}", file=sys.stderr)
    if errors := [f"{name}: {result.error}" for name, result in results.items() if result.error]:
        raise OnwardError("; ".join(errors))


def markdown_table(results: dict[str, Result], workloads: list[str]) -> str:
    rows = [["Engine", *workloads, "Ready in", "Peak PSS on batch"]]
    rows.append(["---", *["---:"] * (len(workloads) + 2)])
    for name, result in results.items():
        scores = result.scores
        speeds = [
            f"{scores[w].tokens_per_second:.1f}" if w in scores else "failed" for w in workloads
        ]
        ready = f"{min(score.ready_seconds for score in scores.values()):.1f} s" if scores else ""
        memory = f"{scores['batch'].peak_pss_bytes / 1e9:.2f} GB" if "batch" in scores else ""
        rows.append([name, *speeds, ready, memory])
    for kind, group in (("unquantized", UNQUANTIZED), ("quantized", QUANTIZED)):
        peers = [result for name, result in results.items() if name in group]
        if peers and "onward" in results:
            ratios = [_ratio(results["onward"], peers, workload) for workload in workloads]
            rows.append([f"**onward / fastest {kind} peer**", *ratios, "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _ratio(ours: Result, peers: list[Result], workload: str) -> str:
    """Blank if any engine failed, since that one may have been the fastest."""
    if any(workload not in result.scores for result in (ours, *peers)):
        return ""
    fastest = max(peer.scores[workload].tokens_per_second for peer in peers)
    return f"**{ours.scores[workload].tokens_per_second / fastest:.2f}x**"


def _chosen(text: str, known: Mapping[str, object]) -> list[str]:
    names = {name.strip() for name in text.split(",")}
    if unknown := sorted(names - known.keys()):
        raise OnwardError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return [name for name in known if name in names]


def processor_name() -> str:
    listing = subprocess.check_output(["lscpu"], text=True, env={"LC_ALL": "C"})
    pairs = (line.partition(":") for line in listing.splitlines())
    facts = {name.strip(): value.strip() for name, _, value in pairs}
    wide = ("avx2", "avx512_vnni", "avx512_bf16", "amx_bf16", "i8mm", "bf16", "sve")
    flags = [flag for flag in wide if flag in facts["Flags"].split()]
    identity = [f"{key.lower()} {facts[key]}" for key in ("CPU family", "Model") if key in facts]
    return f"{len(CORES)} CPUs of {facts['Model name']} ({', '.join(identity + flags)})"


if __name__ == "__main__":
    run_command(compare)
