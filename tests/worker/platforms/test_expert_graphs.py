"""The portable expert operations in a device's graphs."""

from dataclasses import replace

import numpy as np

from onward_protocol.experts import NO_LAYER, ExpertInput
from onward_protocol.forward import PENDING
from onward_protocol.parallel import Rank
from tests.worker.batches import block_tables, make_batch, sampled
from tests.worker.moe import save_moe
from tests.worker.platforms.test_graphs import SETTINGS, assert_same, fill, load_toy, replays


def test_a_graph_follows_the_routes_of_each_step_and_experts_that_move(toy, tmp_path):
    folder, lens = save_moe(tmp_path, "Glm4Moe", vocab_size=512), [3, 9, 5]
    balanced = Rank(expert_parallel=True, balances_experts=True)
    graphs, eager = (
        load_toy(folder, max_num_seqs=4, max_num_batched_tokens=9, **options)
        for options in ({"rank": balanced}, {"enforce_eager": True})
    )
    move = ExpertInput(False, NO_LAYER, 1, np.arange(12, dtype=np.int32)[::-1])
    tables = block_tables([12] * 3)
    fill((graphs, eager), lens, tables)
    replays(toy)
    for step in range(2):
        batch = sampled(make_batch([[PENDING]] * 3, [n + step for n in lens], tables), **SETTINGS)
        assert_same(graphs.run(replace(batch, experts=move)), eager.run(batch))
    assert replays(toy) == [4, 4]
