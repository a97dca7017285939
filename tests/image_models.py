"""Tiny random models that take images, pictures for them, and transformers' view of a chat."""

import base64
import json
import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoTokenizer

from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import TINY_LLAMA

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = 49190
_TEXT = TINY_LLAMA | {"vocab_size": 49280, "pad_token_id": 2}
_TOWER = {"hidden_size": 48, "intermediate_size": 72, "initializer_range": 0.1}
# Like some on the hub, it skips content that is a string.
_PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}<repo_name><image><reponame>"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_smolvlm(folder, kind=transformers.Idefics3ForConditionalGeneration):
    """As in SmolVLM 2.2B, a tile's last pixels fill no patch."""
    tower = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 50, "patch_size": 8}
    text = _TEXT | {"model_type": "llama"}
    _save(folder, kind, text_config=text, vision_config=_TOWER | tower, scale_factor=2)
    sizes = {"size": {"longest_edge": 140}, "max_image_size": {"longest_edge": 50}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(sizes))
    return str(folder)


def save_tiny_qwen(folder, *, old_layout=False):
    tower = {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4, "window_size": 24}
    tower |= {"fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    kind = transformers.Qwen2_5_VLForConditionalGeneration
    configs = {"text_config": _TEXT | {"rope_parameters": rope}, "vision_config": _TOWER | tower}
    _save(folder, kind, original_names=old_layout, **configs)
    settings = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 6400}}
    files = {"processor_config": {"image_processor": settings}}
    if old_layout:
        config = json.loads(Path(folder, "config.json").read_text())
        config = config.pop("text_config") | config | {"rope_theta": 100.0}
        del config["rope_parameters"], config["vision_config"]["rope_parameters"]
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        settings = {"patch_size": 4, "min_pixels": 256, "max_pixels": 6400}
        files = {"config": config, "preprocessor_config": settings}
    for name, content in (files | {"chat_template": {"chat_template": _PARTS_TEMPLATE}}).items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def _save(folder, kind, original_names=True, **config):
    torch.manual_seed(0)
    model = kind(kind.config_class(image_token_id=IMAGE_TOKEN, **config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder, save_original_format=original_names)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ModelFiles(SMOL_VLM).require(name), folder)


def picture(width, height, seed=0):
    blotches = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height))


def file_of(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def image_part(image, **fields):
    """From a picture, a file's bytes or a URL."""
    content = file_of(image) if isinstance(image, Image.Image) else image
    if isinstance(content, bytes):
        content = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": content, **fields}}


def chat_of(*turns, as_image=image_part):
    """Each turn is a list of texts and pictures. The user has the first."""
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else as_image(part)
                for part in turn
            ],
        }
        for index, turn in enumerate(turns)
    ]


class Reference:
    def __init__(self, folder):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model = load(folder, dtype=torch.float32).requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.is_qwen = "qwen" in self.model.config.model_type
        qwen, smol = transformers.Qwen2VLImageProcessorPil, transformers.Idefics3ImageProcessorPil
        self.images = (qwen if self.is_qwen else smol).from_pretrained(folder)

    def inputs(self, *turns):
        images = [part for turn in turns for part in turn if not isinstance(part, str)]
        text = self.tokenizer.apply_chat_template(
            chat_of(*turns, as_image=lambda _: {"type": "image"}),
            chat_template=_PARTS_TEMPLATE if self.is_qwen else None,
            add_generation_prompt=True,
            tokenize=False,
        )
        if not self.is_qwen:
            processor = transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=9)
            return dict(processor(images=[images], text=text, return_tensors="pt"))
        # Qwen's whole processor needs torchvision, for videos.
        inputs = dict(self.images(images, return_tensors="pt"))
        counts, (first, *others) = inputs["image_grid_thw"].prod(1) // 4, text.split("<image>")
        text = first + "".join("<image>" * n + o for n, o in zip(counts, others, strict=True))
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}

    def logits(self, inputs, more=()):
        """At every position of the prompt, and of `more` tokens after it."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([more], dtype=torch.long)], 1)
        inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.is_qwen:
            inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
        return self.model(**inputs).logits[0]
