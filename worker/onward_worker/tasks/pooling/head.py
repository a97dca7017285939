"""What follows the pool: dense layers, normalisation, or a classifier.

Matmuls are dispatched, and so are the same in any batch. The rest is done in float64, whose last
bits, which may depend on where in a batch a row lies, are lost in the rounding to float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.layers.dense import Linear
from onward_worker.models.base import Model
from onward_worker.models.encoder import Encoder
from onward_worker.tasks.pooling.config import ActivationName, Dense, PoolerConfig
from onward_worker.weights.checkpoint import Checkpoint, StoredCheckpoint
from onward_worker.weights.formats import WeightBits
from onward_worker.weights.loader import WeightLoader
from onward_worker.weights.params import WeightRegistry
from onward_worker.weights.readers import open_checkpoint


class PoolerHead:
    def __init__(
        self,
        pooler: PoolerConfig,
        model: Model,
        weights: WeightRegistry,
        modules: dict[str, WeightRegistry],
    ) -> None:
        """A classifier is declared in `weights`, and each dense stage in its folder's registry."""
        self.size = model.config.hidden_size * len(pooler.modes)
        self._stages: list[Callable[[Tensor], Tensor]] = []
        if (activation := pooler.score_activation) and isinstance(model, Encoder):
            hidden, last = model.classifier
            self._add_dense(weights, hidden, self.size, "Tanh", bias=True)
            self._add_dense(weights, last, 1, activation, bias=True)
        elif activation:
            self._add_dense(weights, "score", 1, activation, bias=False)
        for stage in pooler.stages:
            if isinstance(stage, Dense):
                own, dense = modules[stage.folder], stage.settings
                shape = (dense.out_features, dense.activation_function)
                self._add_dense(own, "linear", *shape, bias=dense.bias)
            else:
                self._stages.append(lambda x: functional.normalize(x.double()))
        self.size = min(self.size, pooler.size or self.size)

    def __call__(self, pooled: Tensor) -> Tensor:
        for stage in self._stages:
            pooled = stage(pooled).float()
        return pooled[:, : self.size]

    def _add_dense(
        self,
        weights: WeightRegistry,
        name: str,
        outputs: int,
        activation: ActivationName,
        bias: bool,
    ) -> None:
        linear = Linear(weights, self.size, {name: outputs}, "float32", bias)
        activate = getattr(nn, activation)()
        self._stages.append(lambda x: activate(linear(x).double()))
        self.size = outputs


def load_head(
    pooler: PoolerConfig, model: Model, main: Checkpoint, modules: dict[str, Checkpoint]
) -> PoolerHead:
    checkpoints = [main, *modules.values()]
    declared = [WeightRegistry(c.device, torch.float32, stored=c.shapes) for c in checkpoints]
    head = PoolerHead(pooler, model, declared[0], dict(zip(modules, declared[1:], strict=True)))
    for checkpoint, weights in zip(checkpoints, declared, strict=True):
        WeightLoader(checkpoint).load(weights, WeightBits())
    return head


def open_modules(
    pooler: PoolerConfig, main: Checkpoint, files: ModelFiles
) -> dict[str, Checkpoint]:
    """The weights of the dense stages, by folder."""
    folders = [stage.folder for stage in pooler.stages if isinstance(stage, Dense)]
    return {folder: _module_checkpoint(files, folder, main) for folder in folders}


def _module_checkpoint(files: ModelFiles, folder: str, main: Checkpoint) -> Checkpoint:
    if not isinstance(main, StoredCheckpoint):
        return main  # Random weights, of any name.
    own = ModelFiles(str(files.shards(f"{folder}/model")[0].parent))
    return open_checkpoint(own, main.device)
