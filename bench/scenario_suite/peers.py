"""The peers, in the form of onward's interfaces."""

import base64
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from embeddings import LONGEST, ONNX_EXPORT, PACKAGES
from engines.base import CORES, Setup, drive
from engines.llama_cpp import LlamaCpp
from engines.openvino_pipeline import OpenVino
from engines.vllm_cpu import Vllm
from PIL import Image

from onward_protocol.hub.model_files import ModelFiles
from scenario_suite.inputs import Load
from scenario_suite.interfaces import Run, through_http


def llama_cpp(setup: Setup, flags: list[str]) -> Any:
    engine = LlamaCpp(setup, "f16")
    return through_http(engine, [*engine.arguments("single"), *flags])


def vllm(setup: Setup, flags: list[str]) -> Any:
    has_bfloat16 = "bf16" in Path("/proc/cpuinfo").read_text()
    engine = Vllm(setup, "bfloat16" if has_bfloat16 else "float32")
    return through_http(engine, ["--generation-config", "vllm", *flags])


@contextmanager
def openvino(setup: Setup, flags: list[str]) -> Iterator[Run]:
    engine, log = OpenVino(setup, "fp16"), setup.folder / "scenarios-openvino.log"
    with engine.drive([*engine.arguments("batch"), *flags], log) as (_, ask):
        yield lambda load: ask(load.prompts, load.fields, load.concurrency)


@contextmanager
def onnx_runtime(setup: Setup, flags: list[str]) -> Iterator[Run]:
    def install(folder: Path) -> None:
        setup.run(sys.executable, "-m", "venv", folder)
        setup.run(folder / "bin" / "pip", "install", *PACKAGES)

    python = setup.installed("sentence-transformers", install) / "bin" / "python"
    driver = Path(__file__).parents[1] / "engines" / "embedding_driver.py"
    files = (
        ModelFiles(ONNX_EXPORT).require("onnx/model.onnx"),
        setup.model.require("tokenizer.json"),
    )
    command = [python, "-P", driver, "onnxruntime", *files, LONGEST]
    with drive(command, setup.folder / "scenarios-onnxruntime.log") as (_, ask):
        tuned = set()

        def run(load: Load) -> None:
            """The first load of each kind is the warm-up."""
            is_bulk = len(load.prompts) == 1
            ask("run" if is_bulk in tuned else "tune", load.prompts)
            tuned.add(is_bulk)

        yield run


@contextmanager
def transformers(setup: Setup, flags: list[str]) -> Iterator[Run]:
    """In float32, in this process, one prompt at a time."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(len(CORES))
    model = AutoModelForCausalLM.from_pretrained(setup.checkpoint(), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(setup.checkpoint())

    @torch.inference_mode()
    def run(load: Load) -> None:
        fields = load.fields
        for prompt in load.prompts:
            ids = torch.tensor([tokenizer.encode(prompt) if isinstance(prompt, str) else prompt])
            if load.task == "logits":
                model(ids, use_cache=False)
            elif fields.get("echo"):
                model(ids, use_cache=False).logits.log_softmax(-1).topk(fields["logprobs"])
            else:
                length = dict.fromkeys(("max_new_tokens", "min_new_tokens"), fields["max_tokens"])
                samples, beams = fields.get("temperature", 0) > 0, fields.get("best_of", 1)
                model.generate(ids, do_sample=samples, top_k=0, num_beams=beams, **length)

    yield run


@contextmanager
def transformers_vision(setup: Setup, flags: list[str]) -> Iterator[Run]:
    import torch
    from images import Transformers

    torch.set_num_threads(len(CORES))
    peer = Transformers(setup.model)
    model, processor = peer.load(torch.float32), peer.processor

    @torch.inference_mode()
    def run(load: Load) -> None:
        [[message]] = load.prompts
        *parts, question = message["content"]
        files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]
        chat = [message | {"content": [*[{"type": "image"}] * len(parts), question]}]
        inputs = processor(
            images=[[Image.open(BytesIO(file)) for file in files]],
            text=processor.tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False
            ),
            do_image_splitting=False,
            return_tensors="pt",
        )
        model.generate(**inputs, max_new_tokens=load.fields["max_tokens"], do_sample=False)

    yield run
