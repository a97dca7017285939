"""Takes each image of a batch one denoising step further. What goes wrong with one stays there."""

import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from torch import Tensor

from onward_protocol.control import WorkerConfig
from onward_protocol.diffusion import Diffusion, DiffusionOutput, DiffusionParams
from onward_protocol.errors import ProtocolError, WorkerError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels.platforms import Platform
from onward_worker.loader.sizing import is_out_of_memory
from onward_worker.runner.base import Launched, Runner
from onward_worker.tasks.diffusion.cpu import ImageByImage
from onward_worker.tasks.diffusion.family import (
    EncodedPrompt,
    ImageState,
    PipelineFamily,
    check_finite,
)

_OUT_OF_MEMORY = "the worker ran out of memory for this image; try a smaller size"


class DiffusionRunner(Runner):
    def __init__(
        self, family: PipelineFamily, limits: WorkerInfo, platform: Platform, config: WorkerConfig
    ) -> None:
        self.limits, self._family, self._platform = limits, family, platform
        # Only our CPU kernels give the same bits in any batch.
        self._batches = platform.batch_invariant or (
            platform.is_accelerator and not config.deterministic
        )
        self._states: dict[int, ImageState] = {}
        self._faults: dict[int, str] = {}
        """Both by slot. A cancelled image stays until its slot is taken again."""
        self._empty_prompt = family.encode("")

    @property
    def summary(self) -> str:
        assert self.limits.diffusion is not None
        return f"it generates images of up to {self.limits.diffusion.max_area:,} pixels"

    def launch(self, batch: ForwardInput) -> Launched:
        group = self._check(batch)
        slots, encoded = group.slots.tolist(), {b"": self._empty_prompt}
        for start in group.starts:
            self._begin(slots[start.sequence], start.params, encoded)
        alike = defaultdict[object, list[int]](list)
        for slot in filter(self._states.__contains__, slots):
            alike[self._states[slot].latents.shape if self._batches else slot].append(slot)
        for together in alike.values():
            self._step(together)
        reported = group.slots[batch.logit_rows > 0].tolist()
        images = tuple(filter(None, map(self._report, range(len(reported)), reported)))
        return Launched.on(self._platform, ForwardOutput(batch.meta.batch_id, images=images))

    def _check(self, batch: ForwardInput) -> Diffusion:
        if (group := batch.diffusion) is None:
            raise ProtocolError("this model only generates images")
        known = self._states.keys() | self._faults.keys()
        known |= {group.slots.item(start.sequence) for start in group.starts}
        if not known.issuperset(group.slots.tolist()):
            raise ProtocolError("a sequence's slot holds no image")
        return group

    def _begin(
        self, slot: int, params: DiffusionParams, encoded: dict[bytes, EncodedPrompt]
    ) -> None:
        """Prompts are shared only within a step, so time tells nothing of another tenant's."""
        self._faults.pop(slot, None)
        with self._isolated(slot):
            for prompt in params.prompts:
                if prompt not in encoded:
                    encoded[prompt] = self._family.encode(self._family.info.clean(prompt))
            self._states[slot] = self._family.begin(params, [encoded[p] for p in params.prompts])

    def _step(self, slots: list[int]) -> None:
        predictions = None
        if len(slots) > 1:
            with suppress(Exception):  # Each then tries alone, and only those at fault fail.
                predictions = self._predict(slots)
        for index, slot in enumerate(slots):
            with self._isolated(slot):
                state = self._states[slot]
                own = predictions[index] if predictions else self._predict([slot])[0]
                prediction, *negatives = own
                for negative in negatives:
                    prediction = negative + state.params.cfg_scale * (prediction - negative)
                state.latents = check_finite(self._family.advance(state, prediction))
                state.step += 1

    def _predict(self, slots: list[int]) -> tuple[Tensor, ...]:
        """For each image, an entry for each of its prompts."""
        states = [self._states[slot] for slot in slots]
        entries = [(state, prompt) for state in states for prompt in state.prompts]
        with ImageByImage() if self._platform.batch_invariant else nullcontext():
            predictions = self._family.predict(entries)
        return predictions[:, None].split_with_sizes([len(state.prompts) for state in states])

    def _report(self, row: int, slot: int) -> DiffusionOutput | None:
        state = self._states.get(slot)
        if state and state.step == state.params.steps:
            with self._isolated(slot):
                del self._states[slot]
                return DiffusionOutput(row, self._family.finish(state))
        return DiffusionOutput(row, fault=self._faults[slot]) if slot in self._faults else None

    @contextmanager
    def _isolated(self, slot: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._states.pop(slot, None)
            self._faults[slot] = self._explain(error)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, WorkerError):
            return str(error)
        if is_out_of_memory(error):
            return _OUT_OF_MEMORY
        traceback.print_exc()
        self._platform.runtime.synchronize()  # A device that has faulted raises again.
        return f"the image failed: {error}"
