"""Checkpoints from Intel's AutoRound, which packs its weights as other tools do."""

from typing import Literal

import torch

from onward_worker.weights.readers.awq import read_awq
from onward_worker.weights.readers.compressed_tensors import read_packed_fp4
from onward_worker.weights.readers.fp8 import read_fp8_weights
from onward_worker.weights.readers.gptq import GroupedMethod, GroupSize, blocks_of, read_gptq
from onward_worker.weights.readers.pool import Decoded, TensorPool


class AutoRoundMethod(GroupedMethod):
    packing_format: Literal[
        "auto_round",
        "auto_round:auto_gptq",
        "auto_round:gptqmodel",
        "auto_round:auto_awq",
        "auto_round:llm_compressor",
    ]
    bits: Literal[2, 3, 4, 8]
    data_type: Literal["int", "mx_fp", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4"] = "int"
    sym: bool = True
    extra_config: dict[str, GroupSize] | None = None

    def decode(self, pool: TensorPool) -> Decoded:
        blocks = self.blocks + blocks_of((self.extra_config or {}).values())
        is_version_1 = self.packing_format.endswith("auto_gptq")
        for module in pool.stems(".qweight"):
            if self.packing_format.endswith("awq"):
                stored = read_awq(pool, module, blocks, self.sym)
            else:
                stored = read_gptq(pool, module, self.bits, blocks, is_version_1, self.sym)
            yield f"{module}.weight", stored
        for name in pool.stems("_packed"):
            yield name, read_packed_fp4(pool, pool.take(f"{name}_packed", [torch.uint8]), name)
        yield from read_fp8_weights(pool, blocks)
