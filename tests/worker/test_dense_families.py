"""The dense families against transformers."""

import pytest
import transformers

from tests.checkpoints import save_tiny
from tests.worker.agreement import assert_agrees

GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 2.0}
FAMILIES = {
    "Mistral": {"sliding_window": 9},
    "Qwen2": {},
    "Qwen3": {"head_dim": 24},
    "Granite": GRANITE,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(tmp_path, family):
    kind = getattr(transformers, f"{family}ForCausalLM")
    assert_agrees(save_tiny(tmp_path, kind, vocab_size=300, **FAMILIES[family]))
