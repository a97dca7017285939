"""SmolVLM beside transformers: accuracy with images in the prompt, and time to first token.

Usage: python bench/images.py {accuracy,speed} [--model MODEL] [--detail low] [--repeats N]
"""

import argparse
import base64
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from time import perf_counter, sleep
from typing import Any

# transformers at its best, as for the other peers. torch reads this as it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import httpx
import numpy as np
import torch
from engines.base import CORES, Setup, spawn
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
)

from onward_protocol import ForwardInput
from onward_protocol.control import WorkerConfig
from onward_protocol.hub.image_settings import read_image_settings
from onward_protocol.hub.model_files import ModelFiles, read_json
from onward_protocol.multimodal import ImageItem, Multimodal
from onward_worker.tasks.loading import load_runner

_QUESTION = "Describe this image in detail."
_ANSWER_TOKENS = 100


def pictures() -> list[Image.Image]:
    """A photograph, a chart, a relief map and an icon."""
    chart, relief = Figure(figsize=(8, 5)), Figure(figsize=(6, 6))
    axes = chart.subplots()
    axes.bar(["North", "South", "East", "West"], [12, 31, 7, 22], color="teal")
    axes.set(title="Rainy days by region", ylabel="Days")
    relief.subplots().imshow(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"])
    files = [cbook.get_sample_data("grace_hopper.jpg"), BytesIO(), BytesIO()]
    chart.savefig(files[1])
    relief.savefig(files[2])
    files.append(cbook.get_sample_data("Minduka_Present_Blue_Pack.png"))
    return [Image.open(file).convert("RGB") for file in files]


class Transformers:
    def __init__(self, files: ModelFiles) -> None:
        read_image_settings(files)
        self.folder = str(Setup(Path(), files).checkpoint())
        self.processor = Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(self.folder),
            AutoTokenizer.from_pretrained(self.folder),
            read_json(files.require("processor_config.json"))["image_seq_len"],
        )

    def load(self, dtype: torch.dtype) -> Any:
        model = AutoModelForImageTextToText.from_pretrained(self.folder, dtype=dtype)
        return model.requires_grad_(False)

    def inputs(self, image: Image.Image, text: str, *, split: bool) -> dict[str, Tensor]:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = self.processor.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        options = {"do_image_splitting": split, "return_tensors": "pt"}
        inputs = self.processor(images=[[image]], text=prompt, **options)
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}


def accuracy(files: ModelFiles, split: bool) -> None:
    """Teacher-forced on a question and the float32 model's answer, after each picture.

    No logits at an image's own tokens count: the model was never trained to give any there.
    """
    peer = Transformers(files)
    model, chats = peer.load(torch.float32), []
    for image, topic in zip(
        pictures(), ("execmodel", "exceptions", "types", "naming"), strict=True
    ):
        text = f"{' '.join(topics[topic].split()[:200])}\n\nSet that aside. {_QUESTION}"
        inputs = peer.inputs(image, text, split=split)
        answered = model.generate(**inputs, max_new_tokens=_ANSWER_TOKENS, do_sample=False)
        chats.append(inputs | {"input_ids": answered})
    is_text = torch.cat([chat["input_ids"][0] for chat in chats]) != model.config.image_token_id

    def logprobs(logits: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
        return torch.cat([logits(chat).float() for chat in chats])[is_text].log_softmax(1)

    expected = logprobs(lambda chat: model(**chat).logits[0])
    print(f"{files.name}, {len(expected)} positions\n\n|Run|KL|Same top token|\n|---|---|---|")

    def report(name: str, logits: Callable[[dict[str, Tensor]], Tensor]) -> None:
        actual = logprobs(logits)
        kl = (expected.exp() * (expected - actual)).sum(1).mean()
        same = (expected.argmax(1) == actual.argmax(1)).float().mean()
        print(f"|{name}|{kl:.2e}|{same:.1%}|", flush=True)

    runner = load_runner(WorkerConfig(peer.folder, "", standalone=True, device="cpu"))
    keys, length = itertools.count(), peer.processor.image_seq_len
    normal = peer.processor.image_processor

    def onward(chat: dict[str, Tensor]) -> Tensor:
        tokens = chat["input_ids"][0].numpy()
        values = chat["pixel_values"][0].permute(0, 2, 3, 1).numpy()
        tiles = (255 * (values * normal.image_std + normal.image_mean)).round().astype(np.uint8)
        offsets = np.flatnonzero(tokens == model.config.image_token_id)[::length].tolist()
        pairs = zip(tiles, offsets, strict=True)
        items = tuple(ImageItem(next(keys), tile, 0, offset, length) for tile, offset in pairs)
        block_size = runner.limits.block_size
        batch = ForwardInput.from_prompts([tokens.tolist()], block_size, all_positions=True)
        return torch.tensor(runner.run(replace(batch, multimodal=Multimodal(items))).logits)

    report("onward", onward)
    yardstick = _with_float32_sums(peer.load(torch.bfloat16))
    report("transformers bfloat16", lambda chat: yardstick(**chat).logits[0])


def _with_float32_sums(model: Any) -> Any:
    """torch accumulates bfloat16 matmuls in float32 too, but six times slower on AVX2."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            layer.register_forward_hook(lambda _, __, output: output.bfloat16())
    return model


def speed(files: ModelFiles, split: bool, repeats: int) -> None:
    """From a JPEG file to the first token. Both get the same files, and the first warms them up."""
    photograph, jpegs = np.asarray(pictures()[0].resize((1024, 768))), []
    for seed in range(repeats + 1):  # Noise makes every tile new to every cache.
        noise = np.random.default_rng(seed).integers(-8, 9, photograph.shape)
        noisy = Image.fromarray((photograph + noise).clip(0, 255).astype(np.uint8))
        noisy.save(file := BytesIO(), "JPEG", quality=90)
        jpegs.append(file.getvalue())
    peer, times = Transformers(files), {}

    def measure(name: str, first_token: Callable[[bytes], object]) -> None:
        runs = []
        for jpeg in jpegs:
            started = perf_counter()
            first_token(jpeg)
            runs.append(perf_counter() - started)
        times[name] = runs[1:]

    with serving(peer.folder) as client:

        def ask(jpeg: bytes, tokens: int = 1) -> Any:
            url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
            image = {"url": url, "detail": "high" if split else "low"}
            parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": _QUESTION}]
            body = {"messages": [{"role": "user", "content": parts}], "max_tokens": tokens}
            reply = client.post("/v1/chat/completions", json=body | {"temperature": 0})
            return reply.raise_for_status().json()

        measure("onward, through HTTP", ask)
        answer = ask(jpegs[0], 40)

    torch.set_num_threads(len(CORES))
    # Without instructions for it, bfloat16 is several times slower than float32.
    has_bfloat16 = "bf16" in Path("/proc/cpuinfo").read_text()
    for dtype in (torch.float32, torch.bfloat16)[: 1 + has_bfloat16]:

        def generate(jpeg: bytes, model: Any = peer.load(dtype)) -> None:  # noqa: B008
            with torch.inference_mode():
                inputs = peer.inputs(Image.open(BytesIO(jpeg)), _QUESTION, split=split)
                model.generate(**inputs, max_new_tokens=1, do_sample=False)

        measure(f"transformers {str(dtype).removeprefix('torch.')}, in process", generate)

    print(f"{files.name}, {answer['usage']['prompt_tokens']} prompt tokens, {len(CORES)} cores")
    print(f"onward's answer: {answer['choices'][0]['message']['content']}")
    print("\n|Engine|Seconds to first token|Runs|\n|---|---|---|")
    for name, runs in times.items():
        print(f"|{name}|{median(runs):.2f}|{', '.join(f'{run:.2f}' for run in runs)}|")
    ours, *others = map(median, times.values())
    print(f"\nonward is {min(others) / ours:.2f} times as fast")


@contextmanager
def serving(model: str) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        command = [str(Path(sys.executable).with_name("onward")), "serve", model, "--port", "0"]
        with spawn(command, {}, log) as process:
            while not (ready := re.search(r"serving .+ at (\S+)/v1 ", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                sleep(0.1)
            with httpx.Client(base_url=ready[1], timeout=None, trust_env=False) as client:
                yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--detail", choices=["high", "low"], default="high")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    files, split = ModelFiles(options.model), options.detail == "high"
    if options.part == "accuracy":
        accuracy(files, split)
    else:
        speed(files, split, options.repeats)


if __name__ == "__main__":
    main()
