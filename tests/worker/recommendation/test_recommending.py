"""The recommendation runner, in process, against transformers."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from onward_protocol import ForwardInput
from onward_protocol.errors import OnwardError, ProtocolError
from onward_protocol.forward import BlockCopy, validate
from onward_protocol.recommendation import CatalogueSearch, Recommendation
from onward_worker.kernels.operands import BLOCK_SIZE
from tests.checkpoints import SMOL_135M, save_tiny
from tests.worker.batches import block_tables, ints, load, make_batch
from tests.worker.hybrid import save_tiny_hybrid

FLAN = "google/flan-t5-small"
T5 = {"d_model": 64, "d_kv": 24, "d_ff": 96, "num_layers": 3, "num_decoder_layers": 2}
T5 |= {"num_heads": 3, "vocab_size": 300, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 40}
DECODERS = {
    "llama": (transformers.LlamaForCausalLM, {}),
    "experts": (
        transformers.Qwen3MoeForCausalLM,
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16},
    ),
}
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(3, 300, length).tolist() for length in (150, 1, 33)]
ITEMS = np.unique(RANDOM.integers(10, 22, (600, 3)), axis=0).tolist()
RAGGED = [[5], [5, 6], [7, 6, 5, 8, 9], [7, 6, 5, 9], [7, 7], [8, 5, 5, 5, 5], [9, 5, 6]]


def save(folder, kind):
    if kind in DECODERS:
        family, settings = DECODERS[kind]
        return save_tiny(folder, family, vocab_size=300, **settings)
    torch.manual_seed(0)
    config = transformers.T5Config(**T5, feed_forward_proj=kind, tie_word_embeddings=kind == "relu")
    model = transformers.T5ForConditionalGeneration(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 2 if "relative" in name else 0.1 if parameter.ndim == 1 else 0
            parameter += spread * torch.randn_like(parameter)
        model.shared.weight /= 1 if kind == "relu" else 8
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = (*DECODERS, "relu", "gated-gelu")
    return {kind: save(tmp_path_factory.mktemp(kind), kind) for kind in kinds}


@pytest.fixture
def start(tmp_path):
    def start(model, items=ITEMS, **options):
        path = tmp_path / "items.jsonl"
        path.write_text("".join(f'{{"id": {i}, "tokens": {t}}}\n' for i, t in enumerate(items)))
        return load(model, catalogue=str(path), **options)

    return start


def reference(model):
    encodes = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if encodes else transformers.AutoModelForCausalLM
    return kind.from_pretrained(model, dtype=torch.float32)


def answer(runner, batch, widths):
    group = Recommendation(tuple(CatalogueSearch(width, width) for width in widths))
    batch = dataclasses.replace(batch, recommendation=group)
    validate(batch, runner.limits)
    return [
        (json.loads(found.ids), found.scores.tolist())
        for found in runner.run(batch).recommendations
    ]


def recommend(runner, prompts, widths):
    return answer(runner, ForwardInput.from_prompts(prompts, BLOCK_SIZE), widths)


def constrained_search(model, prompt, items, width):
    skipped = 1 if model.config.is_encoder_decoder else len(prompt)

    def allowed(_, tokens):
        prefix = tokens[skipped:].tolist()
        return sorted({item[len(prefix)] for item in items if item[: len(prefix)] == prefix}) or [0]

    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=len(items[0]),
        prefix_allowed_tokens_fn=allowed,
        length_penalty=0.0,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    ids = [items.index(tokens) for tokens in output.sequences[:, skipped:].tolist()]
    return ids, output.sequences_scores.tolist()


@torch.no_grad()
def score(model, prompt, item):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), labels=torch.tensor([item])).logits[0]
    else:
        logits = model(torch.tensor([prompt + item[:-1]])).logits[0, -len(item) :]
    return logits.log_softmax(1)[range(len(item)), item].sum().item()


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", "portable"])
@pytest.mark.parametrize("kind", [*DECODERS, "relu", "gated-gelu"])
def test_it_finds_what_transformers_finds(models, start, kind, device):
    runner, model = start(models[kind], dtype="float32", device=device), reference(models[kind])
    widths = [8, 2, 30]
    answers = recommend(runner, PROMPTS, widths)
    for found, prompt, width in zip(answers, PROMPTS, widths, strict=True):
        assert_same(found, constrained_search(model, prompt, ITEMS, width))


@pytest.mark.parametrize("kind", ["llama", "relu"])
def test_a_beam_that_covers_the_catalogue_scores_every_item(models, start, kind):
    runner, model = start(models[kind], RAGGED, dtype="float32"), reference(models[kind])
    for found, prompt in zip(recommend(runner, PROMPTS, [7] * 3), PROMPTS, strict=True):
        scores = np.array([score(model, prompt, item) for item in RAGGED])
        order = np.argsort(-scores)
        assert_same(found, (order.tolist(), scores[order].tolist()))


@pytest.mark.parametrize("kind", [*DECODERS, "gated-gelu"])
def test_an_answer_does_not_depend_on_its_batch(models, start, kind):
    runner, widths = start(models[kind]), [300, 5, 512]  # More than one round holds.
    alone = [recommend(runner, [p], [w])[0] for p, w in zip(PROMPTS, widths, strict=True)]
    assert recommend(runner, PROMPTS, widths) == alone
    assert recommend(start(models[kind], enforce_eager=True), PROMPTS, widths) == alone
    exact = recommend(start(models[kind], dtype="float32"), PROMPTS[2:], [512])
    assert alone[2][1] == pytest.approx(exact[0][1], abs=0.1)


def test_an_answer_does_not_depend_on_chunks_or_cached_pages(models, start):
    runner, (prompt, _, other) = start(models["llama"]), PROMPTS
    whole, tables = recommend(runner, [prompt], [20]), block_tables([150, 150])
    assert runner.run(make_batch([prompt[:70]], [0], tables[:1], [0])).recommendations == ()
    beside = make_batch([other, prompt[70:]], [0, 70], tables[::-1], [0, 1])
    assert answer(runner, beside, [20]) == whole
    shared = np.append(tables[0, :4], tables[1, 4])
    hit = make_batch([prompt[-1:]], [149], [shared], [1])
    copy = BlockCopy(ints(tables[0, 4:]), ints(tables[1, 4:]))
    assert answer(runner, dataclasses.replace(hit, block_copy=copy), [20]) == whole


@pytest.mark.parametrize("kind", ["llama", "gated-gelu"])
@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_a_nan_fails_its_own_search_only(tmp_path, start, kind, device):
    path = f"{save(tmp_path, kind)}/model.safetensors"
    tensors = load_file(path)
    table = tensors["model.embed_tokens.weight" if kind == "llama" else "shared.weight"]
    tensors["lm_head.weight"], table[2] = table.clone(), torch.nan
    save_file(tensors, path)
    runner = start(str(tmp_path), device=device)
    sound = recommend(runner, PROMPTS[2:], [9])[0]
    spoiled, beside = recommend(runner, [[2] * 40, PROMPTS[2]], [9, 9])
    assert np.isnan(spoiled[1]).all()
    assert beside[1] == pytest.approx(sound[1], abs=0.1)
    assert recommend(runner, PROMPTS[2:], [9]) == [sound]


@pytest.mark.parametrize(("asked", "longest"), [(None, 1021), (1024, 1021), (1021, 1021), (9, 9)])
def test_the_longest_prompt_leaves_room_for_the_longest_item(models, start, asked, longest):
    runner = start(models["llama"], max_model_len=asked, dtype="float32")
    assert runner.limits.max_model_len == longest
    prompt = (PROMPTS[0] * 7)[:longest]
    [(ids, scores)] = recommend(runner, [prompt], [1])
    expected = score(reference(models["llama"]), prompt, ITEMS[ids[0]])
    assert scores == pytest.approx([expected], abs=1e-4)


def test_a_window_bounds_the_context(tmp_path, start):
    model = save_tiny(tmp_path, transformers.MistralForCausalLM, vocab_size=300, sliding_window=36)
    runner = start(model, dtype="float32")
    assert runner.limits.max_model_len == len(PROMPTS[2])
    expected = constrained_search(reference(model), PROMPTS[2], ITEMS, 4)
    assert_same(recommend(runner, PROMPTS[2:], [4])[0], expected)
    with pytest.raises(OnwardError, match="37 is more than a search's context, 36"):
        start(model, max_model_len=37)
    with pytest.raises(OnwardError, match="no room for a prompt"):
        start(model, [[5] * 36])


def test_what_cannot_work_is_refused_by_name(tmp_path, models, start):
    with pytest.raises(OnwardError, match=r"T5ForConditionalGeneration .* --catalogue"):
        load(models["relu"])
    with pytest.raises(OnwardError, match="overflow float16"):
        start(models["relu"], dtype="float16")
    hybrid = save_tiny_hybrid(tmp_path / "hybrid", vocab_size=300)
    fallback = save_tiny(tmp_path / "fallback", transformers.Olmo2ForCausalLM, vocab_size=300)
    for model, name in ((hybrid, "Qwen3_5"), (fallback, "Olmo2")):
        with pytest.raises(OnwardError, match=f"--catalogue cannot be honoured with {name}"):
            start(model)
    runner = start(models["relu"])
    with pytest.raises(ProtocolError, match=r"only answers .* with recommendations"):
        runner.run(ForwardInput.from_prompts(PROMPTS, BLOCK_SIZE))
    with pytest.raises(ProtocolError, match="each prompt whole"):
        answer(runner, make_batch([[5]], [3], [[1]]), [1])


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL_135M, FLAN])
def test_real_models_find_what_transformers_finds(start, name):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("I bought a tent, boots and")
    items = np.unique(np.random.default_rng(1).integers(1000, 1012, (200, 3)), axis=0).tolist()
    [found] = recommend(start(name, items, dtype="float32", max_model_len=64), [prompt], [8])
    assert_same(found, constrained_search(reference(name), prompt, items, 8))
