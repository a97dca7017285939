"""Encoders, and decoders that pool, against transformers on tiny random checkpoints."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from onward_protocol import ForwardInput
from onward_protocol.embedding import EmbeddingInput
from onward_protocol.errors import OnwardError, ProtocolError
from onward_worker.tasks.pooling import loading
from tests.checkpoints import save_tiny
from tests.sentence_files import add_modules, write_json
from tests.worker.agreement import SETTINGS
from tests.worker.batches import block_tables, ints, load, make_batch
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.moe import save_moe

TEXTS = [np.random.default_rng(n).integers(3, 300, size=n).tolist() for n in (70, 1, 33, 2, 150)]
SECOND_TEXTS = [40, 0, 1, 1, 0]
NO_SECOND_TEXTS = [0] * len(TEXTS)
POOLS = {
    "cls": lambda rows, weights: rows[0],
    "max": lambda rows, weights: rows.amax(0),
    "mean": lambda rows, weights: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, weights: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, weights: weights @ rows / weights.sum(),
    "lasttoken": lambda rows, weights: rows[-1],
}


def tiny(folder, name, **config):
    return save_tiny(folder, getattr(transformers, name), vocab_size=300, **config)


def pooled(folder, modes, skipped=NO_SECOND_TEXTS):
    model, vectors = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32), []
    for text, skip in zip(TEXTS, skipped, strict=True):
        rows = model(torch.tensor([text])).last_hidden_state[0, skip:].detach()
        weights = torch.arange(skip, len(text)) + 1.0
        vectors.append(torch.cat([POOLS[mode](rows, weights) for mode in modes]))
    return torch.stack(vectors)


def vectors(runner, texts, second_texts):
    batch = ForwardInput.from_prompts(texts, 32)
    group = EmbeddingInput(second_texts=ints(second_texts))
    return runner.run(replace(batch, embedding=group)).logits.copy()


def assert_agrees(
    folder, expected, second_texts=NO_SECOND_TEXTS, texts=TEXTS, settings=SETTINGS, **options
):
    """Each text alone, and all in one step. On the CPU kernels the two are the same bits."""
    for device, dtype, tolerance in settings:
        runner = load(folder, device=device, dtype=dtype, max_num_batched_tokens=300, **options)
        pairs = zip(texts, second_texts, strict=True)
        alone = np.concatenate([vectors(runner, [text], [second]) for text, second in pairs])
        mixed = vectors(runner, texts, second_texts)
        np.testing.assert_allclose(alone, expected, atol=tolerance * float(expected.abs().max()))
        np.testing.assert_allclose(mixed, alone, rtol=0, atol=0 if device == "cpu" else tolerance)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("BertModel", "mean", {}),
        ("RobertaForMaskedLM", "mean", {}),
        ("Qwen2Model", "lasttoken", {}),
        ("GPT2LMHeadModel", "lasttoken", {"runner": "pooling"}),
        ("LlamaForCausalLM", "lasttoken", {"runner": "pooling", "enforce_eager": True}),
    ],
)
def test_a_model_with_no_pooling_settings_gives_unit_vectors(tmp_path, name, mode, options):
    folder = tiny(tmp_path, name)
    assert_agrees(folder, normalize(pooled(folder, [mode])), **options)


@pytest.mark.parametrize(
    "save",
    [
        save_tiny_hybrid,
        partial(save_moe, family="GraniteMoe"),
        partial(save_tiny, kind=transformers.Gemma3TextModel, head_dim=32, sliding_window=40),
    ],
    ids=["recurrent", "experts", "window"],
)
def test_other_kinds_of_layer_pool_too(tmp_path, save):
    folder = save(tmp_path, vocab_size=300)
    expected = normalize(pooled(folder, ["lasttoken"]))
    assert_agrees(folder, expected, settings=SETTINGS[:2], runner="pooling")


@pytest.mark.parametrize(
    ("name", "config", "modes"),
    [
        ("XLMRobertaModel", {"pooling_mode_cls_token": True}, ["cls"]),
        ("Qwen3ForCausalLM", {"pooling_mode_lasttoken": True}, ["lasttoken"]),
        ("BertModel", {"pooling_mode": "cls", "include_prompt": False}, ["cls"]),
        ("BertModel", {"pooling_mode": list(POOLS)[::-1], "include_prompt": False}, [*POOLS][::-1]),
    ],
)
def test_the_pooling_config_is_followed(tmp_path, name, config, modes):
    folder = tiny(tmp_path, name)
    add_modules(folder, ("Pooling", config))
    skipped = NO_SECOND_TEXTS if config.get("include_prompt", True) else SECOND_TEXTS
    assert_agrees(folder, pooled(folder, modes, skipped), skipped)


def test_dense_and_normalize_modules_run_in_order(tmp_path):
    folder = tiny(tmp_path, "BertModel")
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    plain = {"out_features": 21, "bias": False, "activation_function": "torch.nn.Identity"}
    modules = [("Pooling", flags), ("Dense", {"out_features": 37}), ("Normalize", {})]
    add_modules(folder, *modules, ("Dense", plain), whole={"truncate_dim": 19})
    first, last = torch.nn.Linear(128, 37), torch.nn.Linear(37, 21, bias=False)
    save_file(first.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    torch.save(last.state_dict(prefix="linear."), tmp_path / "4_Dense/pytorch_model.bin")
    expected = last(normalize(first(pooled(folder, ["max", "mean"])).tanh()))[:, :19]
    assert_agrees(folder, expected.detach())


@pytest.mark.parametrize(
    ("family", "config", "activation"),
    [
        ("Bert", {"sbert_ce_default_activation_function": "torch.nn.Identity"}, torch.clone),
        ("XLMRoberta", {"type_vocab_size": 1}, torch.sigmoid),
        ("Qwen3", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, torch.tanh),
    ],
)
def test_a_cross_encoder_scores_pairs(tmp_path, family, config, activation):
    name = f"{family}ForSequenceClassification"
    folder = tiny(tmp_path, name, num_labels=1, pad_token_id=1, **config)
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    # A decoder's classifier passes over padding at the end.
    texts, scores = [*TEXTS[:-1], TEXTS[-1] + [1, 1] * (family == "Qwen3")], []
    for text, second in zip(texts, SECOND_TEXTS, strict=True):
        types = (torch.arange(len(text)) >= (second or len(text))).long()
        extra = {"token_type_ids": types[None]} if family == "Bert" else {}
        scores.append(model(torch.tensor([text]), **extra).logits.detach())
    assert_agrees(folder, activation(torch.cat(scores)), SECOND_TEXTS, texts)


def test_norms_may_have_their_old_names(tmp_path):
    folder, file = tiny(tmp_path, "BertModel"), tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    assert_agrees(folder, normalize(pooled(folder, ["mean"])), settings=SETTINGS[:1])


def test_a_cpu_s_default_context_keeps_a_step_short(tmp_path, monkeypatch, capsys):
    folder = tiny(tmp_path, "Qwen2Model", max_position_embeddings=4096)
    monkeypatch.setattr(loading, "_CPU_STEP_OPERATIONS", 1e9)
    usual = load(folder).limits
    assert usual.max_model_len < 4096
    assert f"the context is {usual.max_model_len} tokens" in capsys.readouterr().err
    assert load(folder, max_model_len=4096).limits.longest_step > 2 * usual.longest_step


def test_the_context_follows_the_model_and_fits_in_a_step(tmp_path):
    folder = tiny(tmp_path, "RobertaModel", max_position_embeddings=130)
    assert load(folder).limits.max_model_len == 128
    add_modules(folder, ("Pooling", {}), transformer={"max_seq_length": 50})
    assert load(folder).limits.max_model_len == 50
    runner = load(folder, max_model_len=128, max_num_batched_tokens=16)
    limits = runner.limits
    assert (limits.max_num_batched_tokens, limits.batching.whole_prompts_up_to) == (128, 16)
    assert np.isfinite(vectors(runner, [[5] * 128], [0])).all()
    assert vectors(runner, [], []).shape == (0, 64)
    for cached, rows in (([1], [1]), ([0], [2])):
        with pytest.raises(ProtocolError, match="this model"):
            runner.run(make_batch([[5, 6]], cached, block_tables([3]), rows))


@pytest.mark.parametrize(
    ("name", "file", "change", "fault"),
    [
        ("BertModel", "config.json", {"position_embedding_type": "relative_key"}, "position_emb"),
        ("BertModel", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("LlamaModel", "config.json", {"is_causal": False}, "is_causal"),
        ("LlamaModel", "config.json", {"use_bidirectional_attention": True}, "use_bidirectional"),
        ("BertModel", "1_Pooling/config.json", {"pooling_mode": "median"}, "= median"),
        ("BertModel", "sentence_bert_config.json", {"tokenizer_args": {"bos": 1}}, "args.bos"),
        ("BertModel", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "message"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, name, file, change, fault):
    add_modules(tiny(tmp_path, name), ("Pooling", {}))
    write_json(tmp_path / file, json.loads((tmp_path / file).read_text()) | change)
    with pytest.raises(OnwardError, match=fault):
        load(str(tmp_path))


def test_unknown_modules_labels_and_flags_are_refused(tmp_path):
    folder = tiny(tmp_path, "BertForSequenceClassification", num_labels=3)
    for options, fault in [
        ({}, "num_labels = 3"),
        ({"runner": "generate"}, "generates no text"),
        ({"draft_length": 2}, "--speculate"),
    ]:
        with pytest.raises(OnwardError, match=fault):
            load(folder, **options)
    for kinds, fault in [(["Pooling", "LSTM"], "LSTM"), (["Dense", "Pooling"], "order")]:
        add_modules(Path(folder), *((kind, {}) for kind in kinds))
        with pytest.raises(OnwardError, match=fault):
            load(folder)
