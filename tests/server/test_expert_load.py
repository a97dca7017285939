"""A model with experts, from the client to /metrics."""

import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from tests.launch import Server, wait_for
from tests.worker.moe import save_moe


def test_each_experts_tokens_reach_the_metrics_once_the_server_is_idle(tmp_path):
    folder, prompt = save_moe(tmp_path, "GraniteMoe"), list(range(100, 120))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # More steps than lie between two collections, and not a multiple of those.
    text = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
    first, last = model(text[:, :-1], output_router_logits=True).router_logits
    # Only the rows that need logits go through the last layer's experts.
    expected = {
        (str(layer), str(expert)): count
        for layer, logits in enumerate((first, last[len(prompt) - 1 :]))
        for expert, count in enumerate(logits.topk(3).indices.flatten().bincount(minlength=6))
    }

    with Server(folder, "--dtype", "float32", "--speculate", "off") as server:

        def counts():
            return {
                (sample.labels["layer"], sample.labels["expert"]): sample.value
                for family in text_string_to_metric_families(server.http.get("/metrics").text)
                for sample in family.samples
                if sample.name == "onward:expert_tokens_total"
            }

        assert counts() == {}
        assert server.complete(prompt, max_tokens=40).usage.completion_tokens == 40
        wait_for(lambda: sum(counts().values()) >= sum(expected.values()))
        assert counts() == expected
