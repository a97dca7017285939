"""The dense families against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from llguidance import LLMatcher
from safetensors import safe_open

from onward_protocol import OnwardError
from onward_protocol.control import WorkerConfig
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.models.registry import identify
from onward_worker.tasks.generate.guidance.masks import GrammarBudget, GrammarMasks
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary
from onward_worker.tasks.loading import load_runner
from tests.checkpoints import SMOL_135M, TINY_LLAMA, rewrite_config, save_tiny
from tests.worker.agreement import EXACT_ON_CPU, SETTINGS, assert_agrees
from tests.worker.batches import ints

GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 2.0}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = ALTERNATING | {"head_dim": 24, "query_pre_attn_scalar": 40}
FAMILIES = {
    "Mistral": {"sliding_window": 9},
    "Qwen2": {},
    "Qwen3": {"head_dim": 24},
    "Granite": GRANITE,
    "Gemma3": GEMMA,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
OLDER_LAYOUTS = {
    "yarn": ("Qwen2", {"rope_theta": 1e3, "rope_scaling": YARN}),
    "yarn's options": (
        "Qwen2",
        {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 8, "truncate": False}},
    ),
    "Ministral": ("Mistral", ALTERNATING),
    "Gemma 3": (
        "Gemma3",
        {"rope_theta": 3e4, "rope_local_base_freq": 50, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "layer_types": None},
    ),
}


def save(folder, family, **options):
    kind = getattr(transformers, f"{family}ForCausalLM")
    return save_tiny(folder, kind, **{"vocab_size": 300} | FAMILIES[family] | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(tmp_path, family):
    assert_agrees(save(tmp_path, family))


def save_gpt2(folder, **options):
    return save_tiny(folder, transformers.GPT2LMHeadModel, vocab_size=300, **options)


def test_gpt_2_agrees_with_transformers(tmp_path):
    assert_agrees(save_gpt2(tmp_path, scale_attn_by_inverse_layer_idx=True))


def test_a_gpt2_cannot_draft_past_its_positions(tmp_path):
    target = save_gpt2(tmp_path / "long", max_position_embeddings=512)
    draft = save_gpt2(tmp_path / "short", max_position_embeddings=256)
    with pytest.raises(OnwardError, match="has 256 positions"):
        load_runner(WorkerConfig(str(target), "", draft_model=str(draft)))


def test_a_gpt2_with_an_activation_that_the_kernels_lack(tmp_path):
    assert_agrees(save_gpt2(tmp_path, activation_function="quick_gelu"))


def test_the_options_of_gpt_2(tmp_path):
    options = {"n_inner": 72, "activation_function": "relu", "layer_norm_epsilon": 0.01}
    save_gpt2(tmp_path, scale_attn_weights=False, tie_word_embeddings=False, **options)
    assert_agrees(tmp_path, settings=EXACT_ON_CPU)


@pytest.mark.parametrize("layout", OLDER_LAYOUTS)
def test_the_layouts_of_hub_configs(tmp_path, layout):
    family, changes = OLDER_LAYOUTS[layout]
    rewrite_config(save(tmp_path, family), without=["rope_parameters"], **changes)
    assert_agrees(tmp_path, settings=EXACT_ON_CPU)
    if "yarn" in layout:
        assert identify(ModelFiles(str(tmp_path)))[1].max_position_embeddings == 2048


@pytest.mark.parametrize("family", ["Llama", *FAMILIES])
def test_an_absent_field_has_the_default_of_transformers(tmp_path, family):
    architecture = f"{family}ForCausalLM"
    theirs = getattr(transformers, architecture).config_class()
    sizes = ("vocab_size", "hidden_size", "intermediate_size")
    sizes += ("num_hidden_layers", "num_attention_heads")
    complete, configs = json.loads(theirs.to_json_string(use_diff=False)), []
    for fields in (complete, {size: complete[size] for size in sizes}):
        (tmp_path / "config.json").write_text(
            json.dumps(fields | {"architectures": [architecture]})
        )
        config = identify(ModelFiles(str(tmp_path)))[1]
        styles = [config.attention(layer) for layer in range(config.num_hidden_layers)]
        shared = ("rms_norm_eps", "tie_word_embeddings", "hidden_act", "max_position_embeddings")
        configs.append([styles, config.scales, *(getattr(config, name) for name in shared)])
    assert configs[0] == configs[1]


def test_the_text_of_a_gemma_3_that_takes_images_with_its_real_head_size(tmp_path):
    text = TINY_LLAMA | ALTERNATING | {"vocab_size": 300}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.set_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    rewrite_config(tmp_path, text_config=text, without=["tie_word_embeddings"])
    with safe_open(Path(tmp_path, "model.safetensors"), "pt") as file:
        assert (
            file.get_slice("language_model.model.layers.0.self_attn.k_norm.weight")[:].numel()
            == 256
        )
    assert_agrees(tmp_path, settings=SETTINGS[::2])


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_logit_softcapping": 50.0},
        {"final_logit_softcapping": 30.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "mish"},
        {"layer_types": ["full_attention"]},
        {"rope_parameters": {"rope_theta": 5.0}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_gemma_3_cannot_honour_is_refused_by_name(tmp_path, changes):
    fields = TINY_LLAMA | changes | {"architectures": ["Gemma3ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(OnwardError) as refusal:
        identify(ModelFiles(str(tmp_path)))
    assert next(iter(changes)) in str(refusal.value).replace(str(tmp_path), "")


def test_a_grammar_allows_only_the_tokens_that_the_model_has_rows_for():
    """Gemma 3's tokenizer has more. So may the tokens that stop a request."""
    vocabulary = Vocabulary(ModelFiles(SMOL_135M), 1001, frozenset({2}))
    source = LLMatcher.grammar_from_regex("[a-z ]*").encode()
    grammar = GrammarMasks(source, ints([2, 4000]), vocabulary, GrammarBudget(vocabulary))
    mask = grammar.mask_after(ints([])).result()
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0]
    assert allowed[0] == 2
    assert 990 < allowed[-1] < 1001
