"""Keeps the imports of plug-ins and model families working, where a module has moved.

A class that was renamed within its module has an alias there. onward itself uses neither.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = "onward_worker."
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "kernels.beam_ops": ("kernels.ops", {}),
    "kernels.expert_ops": ("kernels.ops", {}),
    "kernels.recurrent_ops": ("kernels.ops", {}),
    "kernels.collectives": ("kernels.operands", {"Part": "Shard"}),
    "layers.checkpoint": ("weights.params", {"Checkpoint": "WeightRegistry"}),
    "layers.rotary": ("layers.rope", {"Rotation": "RotaryEmbedding"}),
    "models.mixture": ("models.moe", {"Mixture": "MoEDecoder", "MixtureConfig": "MoEConfig"}),
}
"""Each former module's successor, and the names that differ there."""


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        has_moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MOVED
        return ModuleSpec(name, self) if has_moved else None

    def exec_module(self, module: ModuleType) -> None:
        successor, renamed = _MOVED[module.__name__.removeprefix(_PREFIX)]
        members = vars(importlib.import_module(_PREFIX + successor))
        names = {name: name for name in members if not name.startswith("_")} | renamed
        vars(module).update({former: members[name] for former, name in names.items()})


def install() -> None:
    sys.meta_path.append(_MovedModules())
