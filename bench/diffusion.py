"""Times images through HTTP beside the diffusers pipeline, and checks that they agree.

docs/performance.md describes the method.
"""

import base64
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Annotated, Any

import diffusers
import numpy as np
import torch
import typer
from compare import processor_name
from PIL import Image
from typer import Option

sys.path.append(str(Path(__file__).parent.parent))
from tests.launch import Server
from tests.pipelines import difference, save_flux, save_pixart

AT_ONCE = 8
PROMPT = "A lighthouse at dusk, number {}."
"""The random tokenizers take a token for each character."""
PROMPT_TOKENS = 120
_SETTLE_SECONDS = 0.3
"""For the last engine's threads to stop spinning."""
_SAVERS: dict[str, Callable[[str], Any]] = {
    "flux": lambda folder: save_flux(folder, heads=6, head_size=128, layers=2, vae_width=16),
    "pixart": lambda folder: save_pixart(folder, heads=12, head_size=64, layers=4, vae_width=16),
}
_PIXART_OPTIONS = {"clean_caption": False, "use_resolution_binning": False}


def diffusion(
    family: Annotated[list[str] | None, Option(help="flux or pixart. By default, both.")] = None,
    side: Annotated[int, Option(min=16, help="Of each image, in pixels.")] = 256,
    steps: Annotated[int, Option(min=1, help="Denoising steps.")] = 4,
    dtype: Annotated[str, Option(help="onward's. The pipeline runs in float32.")] = "auto",
) -> None:
    """Time images beside the diffusers pipeline."""
    print(f"{side}x{side} pixels in {steps} steps, on {processor_name()}. Seconds an image.")
    for name in family or _SAVERS:
        with TemporaryDirectory() as folder:
            _SAVERS[name](folder)
            with Server(folder, "--dtype", dtype, "--max-model-len", PROMPT_TOKENS) as server:
                _compare(name, server, folder, side, steps)


def _compare(name: str, server: Server, folder: str, side: int, steps: int) -> None:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    options = {"width": side, "height": side, "num_inference_steps": steps}
    options |= {"max_sequence_length": PROMPT_TOKENS} | (
        _PIXART_OPTIONS if name == "pixart" else {}
    )

    def call_pipeline(*seeds: int) -> list[Image.Image]:
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return pipeline(list(map(PROMPT.format, seeds)), generator=generators, **options).images

    def post(seed: int) -> Image.Image:
        body = {"prompt": PROMPT.format(seed), "size": f"{side}x{side}", "steps": steps}
        reply = server.http.post("/v1/images/generations", json=body | {"seed": seed})
        [image] = reply.raise_for_status().json()["data"]
        return Image.open(BytesIO(base64.b64decode(image["b64_json"])))

    def post_together(*seeds: int) -> list[Image.Image]:
        with ThreadPoolExecutor(len(seeds)) as threads:
            return list(threads.map(post, seeds))

    engines, seeds = {"diffusers": call_pipeline, "onward": post_together}, range(AT_ONCE)
    for generate in engines.values():
        generate(AT_ONCE)
    turns = [[_timed(generate, seed) for generate in engines.values()] for seed in seeds]
    alone = dict(zip(engines, zip(*turns, strict=True), strict=True))
    single = {engine: median(seconds for seconds, _ in runs) for engine, runs in alone.items()}
    batches = {engine: _timed(generate, *seeds) for engine, generate in engines.items()}
    batched = {engine: seconds / AT_ONCE for engine, (seconds, _) in batches.items()}

    size = pipeline.transformer.num_parameters() / 1e6
    print(
        f"\n| {name}, {size:.0f}M | One at a time | {AT_ONCE} at once | Gain |\n|---|--:|--:|--:|"
    )
    for engine in engines:
        gain = single[engine] / batched[engine]
        print(f"| {engine} | {single[engine]:.3f} | {batched[engine]:.3f} | {gain:.2f}x |")
    ratios = [f"{times['diffusers'] / times['onward']:.2f}x" for times in (single, batched)]
    print(f"| onward's speed / diffusers' | {' | '.join(ratios)} | |")
    ours, theirs = ([np.asarray(i) for _, [i] in alone[e]] for e in ("onward", "diffusers"))
    for what, images in (("diffusers", theirs), ("a batch", map(np.asarray, batches["onward"][1]))):
        print(f"Largest difference from {what}: {max(map(difference, ours, images))} of 255.")


def _timed(
    generate: Callable[..., list[Image.Image]], *seeds: int
) -> tuple[float, list[Image.Image]]:
    sleep(_SETTLE_SECONDS)
    start = perf_counter()
    images = generate(*seeds)
    return perf_counter() - start, images


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(diffusion)
    app()
