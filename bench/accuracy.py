"""KL divergence from the float32 transformers model, teacher-forced.

Usage: python bench/accuracy.py [MODEL] [--gguf FILE]
"""

import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from onward_protocol import ForwardInput
from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.tasks.loading import load_runner

_TOKENS = 256
# Model-written, to stand beside the prose of Python's reference manual.
_STORY = (
    "The ferry left at dawn, before the bakery had opened, so Marit crossed the sound hungry. She"
    " had promised her brother that she would count the seals, and she did, but after forty she"
    " began to suspect that the same few were swimming round the boat. On the island the path"
    " climbed through heather to a house whose door had been painted three different blues. Nobody"
    " answered. A note on the step said that the key was under the third flowerpot, that the stove"
    " needed patience, and that the goat was not to be believed."
)
_CHAT = [
    {"role": "user", "content": "Why does bread go stale faster in the fridge?"},
    {
        "role": "assistant",
        "content": "Staling is mostly starch recrystallising, not drying out. That happens fastest"
        " just above freezing, so a fridge speeds it up, while a freezer nearly stops it. Warming"
        " a slice melts the crystals again, which is why toast from old bread tastes fine.",
    },
    {"role": "user", "content": "Write a Python function that returns the median of a list."},
    {
        "role": "assistant",
        "content": "```python\ndef median(values):\n    ordered = sorted(values)\n    middle ="
        " len(ordered) // 2\n    if len(ordered) % 2:\n        return ordered[middle]\n    return"
        " (ordered[middle - 1] + ordered[middle]) / 2\n```",
    },
]
_PLAIN_CHAT = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"


class Accuracy(NamedTuple):
    kl: float
    same_top_token: float


class _LinearOverride(TorchFunctionMode):
    """Stands in for every `linear`, and is given its input, its weight and any bias."""

    def __init__(self, multiply: Callable[..., Tensor]) -> None:
        self._multiply = multiply

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear:
            return self._multiply(*(operand for operand in args if operand is not None))
        if func is torch.addmm:  # GPT-2's layers.
            return self._multiply(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


class Reference:
    def __init__(self, model: str, gguf: str | None = None) -> None:
        """With a `gguf` file of the model, the reference has that file's values."""
        files = ModelFiles(model)
        for name in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            files.find(name)
        self._folder = str(files.folder)
        tokenizer = AutoTokenizer.from_pretrained(self._folder)
        template = None if tokenizer.chat_template else _PLAIN_CHAT
        texts = [_STORY, tokenizer.apply_chat_template(_CHAT, None, None, template, tokenize=False)]
        texts += [topics[name] for name in ("execmodel", "exceptions", "types")]
        self._prompts = [tokenizer.encode(text[:4000])[:_TOKENS] for text in texts]
        self.positions = sum(map(len, self._prompts))
        self._model = self._load(torch.float32)
        if gguf:
            stored = load_gguf_checkpoint(gguf, return_tensors=True, model_to_load=self._model)
            self._model.load_state_dict(stored["tensors"], strict=False)
        self._expected = self._run(self._model).log_softmax(1)

    def of_onward(self, folder: str | None = None, **options: Any) -> Accuracy:
        """A `folder` holds another checkpoint of the same function."""
        options = {"max_num_batched_tokens": self.positions} | options
        runner = load_runner(
            WorkerConfig(folder or self._folder, "", standalone=True, device="cpu", **options)
        )
        batch = ForwardInput.from_prompts(
            self._prompts, runner.limits.block_size, all_positions=True
        )
        return self._score(torch.from_numpy(runner.run(batch).logits))

    def of_bfloat16(self) -> Accuracy:
        model = self._load(torch.bfloat16)
        # torch accumulates bfloat16 matmuls in float32 too, but six times slower on AVX2.
        with _LinearOverride(lambda *operands: linear(*(t.float() for t in operands)).bfloat16()):
            return self._score(self._run(model))

    def of_ggml(self, kind: str) -> Accuracy:
        """llama.cpp's Q8_0 or Q4_0 arithmetic, simulated.

        Both keep the output layer in Q8_0, and routers as they are.
        """
        model, routers = copy.deepcopy(self._model), set()
        model.lm_head.weight = torch.nn.Parameter(_q8_0(model.lm_head.weight.detach()))
        layers = next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList))
        for name, weight in layers.named_parameters():
            if name.endswith((".router.weight", ".gate.weight")):
                routers.add(weight)
            elif weight.ndim > 1:
                weight.data = (_q4_0 if kind == "Q4_0" else _q8_0)(weight.data)
        with _LinearOverride(lambda x, w, *bias: linear(x if w in routers else _q8_0(x), w, *bias)):
            return self._score(self._run(model))

    def of_8_bit_activations(self) -> Accuracy:
        """What llama.cpp adds to the error of a quantized file, simulated."""
        with _LinearOverride(lambda x, *others: linear(_q8_0(x), *others)):
            return self._score(self._run(self._model))

    def _load(self, dtype: torch.dtype) -> Any:
        """Eager experts multiply through `linear`, like the other layers."""
        options = {"dtype": dtype, "experts_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(self._folder, **options)

    def _run(self, model: Any) -> Tensor:
        with torch.no_grad():
            return torch.cat([model(torch.tensor([p])).logits[0].float() for p in self._prompts])

    def _score(self, logits: Tensor) -> Accuracy:
        expected, actual = self._expected, logits.log_softmax(1)
        kl = (expected.exp() * (expected - actual)).sum(1).mean()
        return Accuracy(float(kl), float((expected.argmax(1) == actual.argmax(1)).float().mean()))


def _q8_0(values: Tensor) -> Tensor:
    blocks = values.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).nan_to_num().round() * step.half()).flatten(-2)


def _q4_0(values: Tensor) -> Tensor:
    blocks = values.unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return ((blocks / step).nan_to_num().round().clamp(max=7) * step.half()).flatten(-2)


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    gguf: Annotated[str | None, typer.Option(help="Measure from this file's own values.")] = None,
) -> None:
    reference = Reference(model, gguf)
    if gguf:
        rows = {
            "8-bit activations, simulated": reference.of_8_bit_activations(),
            "onward": reference.of_onward(gguf),
        }
    else:
        rows = {
            "transformers bfloat16": reference.of_bfloat16(),
            "onward": reference.of_onward(),
            "onward float32": reference.of_onward(dtype="float32"),
            "Q8_0, simulated": reference.of_ggml("Q8_0"),
            "onward int8": reference.of_onward(quantization=Quantization.INT8),
            "Q4_0, simulated": reference.of_ggml("Q4_0"),
            "onward int4": reference.of_onward(quantization=Quantization.INT4),
        }
    print(f"{model}, {reference.positions} positions\n\n|Run|KL|Same top token|\n|---|---|---|")
    for name, (kl, same) in rows.items():
        print(f"|{name}|{kl:.2e}|{same:.1%}|")


if __name__ == "__main__":
    typer.run(main)
