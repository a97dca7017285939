"""Reports the experts' load, and moves them between steps once a thread has packed them (EPLB)."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.experts import NO_LAYER, ExpertInput
from onward_protocol.forward import ForwardOutput
from onward_worker.kernels.platforms import Platform
from onward_worker.layers.experts import Preloaded
from onward_worker.models.base import Model
from onward_worker.runner.buffers import StepBuffer

_FAILED, _RUNNING, _READY = range(3)
"""The least of the ranks' states is that of all."""


class ExpertRebalancer:
    def __init__(self, model: Model, platform: Platform) -> None:
        self._layers, self._load, self._ranks = model.expert_layers, model.expert_load, model.ranks
        self._platform, self._thread = platform, ThreadPoolExecutor(1)
        self._under_way: dict[tuple[int, bytes], Future[Preloaded]] = {}
        """The latest layer and placement, unless that has been activated."""
        self._failed: tuple[int, bytes] | None = None
        """One that a rank could not preload. It never becomes ready."""

    def carry_out(
        self, group: ExpertInput, output: ForwardOutput, buffer: StepBuffer
    ) -> ForwardOutput:
        if group.collect_load and (load := self._load) is not None:
            output = replace(output, expert_load=buffer.fetch(load.clone(), len(load)))
            load.zero_()
        if group.placement is not None:
            output = replace(output, preloaded=self._move(group, group.placement))
        return output

    def _move(self, group: ExpertInput, placement: I32) -> bool:
        """Returns whether every rank has finished with the layer to preload."""
        activates = group.layer_to_activate != NO_LAYER
        index = group.layer_to_activate if activates else group.layer_to_preload
        if (layer := self._layers.get(index)) is None:
            raise ProtocolError(f"layer {index} has no experts")
        placement = placement.copy()  # The batch's memory does not last.
        if (key := (index, placement.tobytes())) == self._failed and not activates:
            return False
        if key not in self._under_way:
            layer.check(placement)
            if self._platform.is_accelerator and (rank := self._ranks.layout).local_count > 1:
                # Each thread has a current device of its own.
                self._thread.submit(self._platform.take_device, rank.local_index, rank.local_count)
            self._under_way = {key: self._thread.submit(layer.preload, placement)}
        if activates:
            layer.activate(placement, self._under_way.pop(key).result())
            return False
        state = int(self._ranks.world.least(_state(self._under_way[key])))
        if state == _FAILED:
            self._failed, self._under_way = key, {}
        return state == _READY


def _state(job: Future[Preloaded]) -> int:
    if not job.done():
        return _RUNNING
    if (error := job.exception()) is None:
        return _READY
    print(f"onward: experts stay where they are: cannot preload them: {error!r}", file=sys.stderr)
    return _FAILED
