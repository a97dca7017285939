"""Data ranks that share experts, behind the server."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.launch import Server, wait_for
from tests.server.test_recovery import RESTARTS
from tests.worker.moe import save_moe

FLAGS = ("--data-parallel-size", 2, "--enable-expert-parallel", "--enable-eplb")


@pytest.mark.slow
def test_streams_keep_their_text_while_experts_move_and_a_rank_dies(tmp_path):
    folder, options = save_moe(tmp_path, "GraniteMoe"), {"extra": {"ignore_eos": True}}
    with Server(folder, *FLAGS, "--num-redundant-experts", 1, "--dtype", "float32") as server:

        def streams():
            prompts = ("Hello", "Once")
            return [server.complete(p, stream=True, max_tokens=400, **options) for p in prompts]

        def text(chunks):
            return "".join(chunk.choices[0].text for chunk in chunks)

        def total(name):
            families = text_string_to_metric_families(server.http.get("/metrics").text)
            return sum(s.value for family in families for s in family.samples if s.name == name)

        expected = list(map(text, streams()))
        wait_for(lambda: server.metric("onward:expert_moves_total"))
        choices = 2 * 400 * 2 * 3  # Streams, tokens, layers, and experts for each.
        wait_for(lambda: total("onward:expert_tokens_total") == choices)
        assert total("onward:expert_rank_tokens_total") == choices

        running, victim = streams(), server.children()["onward-worker-1"]
        firsts = list(map(next, running))
        victim.kill()
        assert [text([f, *s]) for f, s in zip(firsts, running, strict=True)] == expected
        assert server.metric(RESTARTS) == 1
        assert "Traceback" not in server.output()
