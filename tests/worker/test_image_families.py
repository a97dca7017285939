"""The families that take images against transformers, from the server's pixels to logits."""

import asyncio
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from onward.endpoints.conversation import Conversation
from onward.generation.served_model import ServedModel
from onward.generation.startup import processor_template
from onward.inputs.images.processors import find_image_processor
from onward.inputs.images.sources import Sources
from onward.inputs.pixel_budget import to_media
from onward.inputs.prompt_images import ImageReader
from onward.inputs.tokenizer import Tokenizer
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.multimodal import ImageItem, Multimodal
from onward_worker.kernels import dispatch, platforms
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import Sizing
from onward_worker.weights.formats import DRAFT
from tests.image_models import Reference, chat_of, picture, save_tiny_qwen, save_tiny_smolvlm
from tests.worker.agreement import SETTINGS
from tests.worker.batches import block_tables, load, make_batch

WIDE, TALL = picture(90, 57), picture(29, 61, seed=1)
CHATS = [[["Compare", WIDE, "and", TALL], ["No."], [WIDE, "Again?"]], [[TALL, "What is it?"]]]
NEWER_SMOLVLM = partial(save_tiny_smolvlm, kind=transformers.SmolVLMForConditionalGeneration)


def prompts_of(folder):
    files, limits = ModelFiles(folder), SimpleNamespace(max_model_len=1024, vocab_size=49280)
    tokenizer = Tokenizer(files, processor_template(files))
    images = ImageReader(find_image_processor(files), tokenizer, Sources([]))
    engine = SimpleNamespace(metrics=None, limits=lambda: limits)
    model = ServedModel("tiny", engine, tokenizer, images=images)
    for turns in CHATS:
        prompt = asyncio.run(model.encode_chat(Conversation(messages=chat_of(*turns)).chat()))
        yield prompt._replace(media=[media for i in prompt.images for media in to_media(i)])


def logits_in_chunks(runner, prompts, size):
    """All the prompts share each step, until the shorter ones have ended."""
    tables, rows = block_tables([len(p.token_ids) for p in prompts]), [[] for _ in prompts]
    for start in range(0, len(prompts[0].token_ids), size):
        live = [p for p in prompts if len(p.token_ids) > start]
        chunks = [p.token_ids[start : start + size] for p in live]
        images = tuple(
            ImageItem(hash(m.digest), m.pixels, sequence, m.offset, m.length)
            for sequence, p in enumerate(live)
            for m in p.media
            if start - m.length < m.offset < start + size
        )
        batch = make_batch(chunks, [start] * len(live), tables[: len(live)])
        batch = replace(batch, multimodal=Multimodal(images))
        if live[0].position_offsets is not None:
            own = np.split(batch.positions, np.cumsum(batch.attention.query_lens)[:-1])
            pairs = zip(live, own, strict=True)
            offsets = [p.position_offsets.take(at, axis=0, mode="clip") for p, at in pairs]
            batch = replace(batch, position_offsets=np.concatenate(offsets))
        parts = np.split(runner.run(batch).logits.copy(), np.cumsum(list(map(len, chunks)))[:-1])
        for done, part in zip(rows, parts, strict=False):
            done.append(part)
    return np.concatenate([part for done in rows for part in done])


@pytest.mark.parametrize(
    ("save", "settings"),
    [
        (save_tiny_smolvlm, SETTINGS),
        (NEWER_SMOLVLM, SETTINGS[1:2]),
        (save_tiny_qwen, SETTINGS),
        (partial(save_tiny_qwen, old_layout=True), SETTINGS[1:2]),
    ],
)
def test_agrees_with_transformers(tmp_path, save, settings):
    reference, prompts = Reference(folder := save(tmp_path)), list(prompts_of(folder))
    inputs = [reference.inputs(*turns) for turns in CHATS]
    assert [p.token_ids for p in prompts] == [i["input_ids"][0].tolist() for i in inputs]
    expected = np.concatenate([reference.logits(i) for i in inputs])
    for device, dtype, tolerance in settings:
        runner = load(folder, device=device, dtype=dtype)
        model, encoded = runner.step.model, []

        def count(pixels, embed=model.embed_image, encoded=encoded):
            encoded.append(pixels)
            return embed(pixels)

        model.embed_image = count
        alone = np.concatenate([logits_in_chunks(runner, [p], 1000) for p in prompts])
        mixed = logits_in_chunks(runner, prompts, 23)
        assert np.abs(alone - expected).max() <= 2 * tolerance
        assert np.abs(mixed - alone).max() <= (0 if device == "cpu" else tolerance)
        assert len(encoded) == len({m.digest for p in prompts for m in p.media})
    odd = ImageItem(1, np.zeros((5, 5, 3), np.uint8), 0, 0, 1)
    with pytest.raises(ProtocolError, match="this model takes images"):
        runner.run(replace(make_batch([[1, 2]], [0], [[1]]), multimodal=Multimodal((odd,))))


def test_a_self_draft_has_no_tower(tmp_path):
    config, platform = WorkerConfig(save_tiny_smolvlm(tmp_path), ""), platforms.detect("cpu")
    dispatch.use_platform(platform)
    loader = ModelLoader(config, platform)
    model = loader.build(Sizing(config, loader.config, platform), DRAFT, drafts=True)
    names = [part.name for param in model.weights.params for part in param.parts]
    assert names
    assert not [name for name in names if "vision" in name]
