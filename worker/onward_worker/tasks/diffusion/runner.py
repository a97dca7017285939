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
from onward_worker.tasks.diffusion.family import Canvas, Family, Text, check_finite

_OUT_OF_MEMORY = "the worker ran out of memory for this image; try a smaller size"


class DiffusionRunner(Runner):
    def __init__(
        self, family: Family, limits: WorkerInfo, platform: Platform, config: WorkerConfig
    ) -> None:
        self.limits, self._family, self._platform = limits, family, platform
        # Only our CPU kernels give the same bits in any batch.
        self._batches = platform.recorded or (platform.is_accelerator and not config.deterministic)
        self._canvases: dict[int, Canvas] = {}
        self._faults: dict[int, str] = {}
        """Both by slot. A cancelled image stays until its slot is taken again."""
        self._empty_text = family.encode("")

    @property
    def summary(self) -> str:
        assert self.limits.diffusion is not None
        return f"it draws images of up to {self.limits.diffusion.max_area:,} pixels"

    def launch(self, batch: ForwardInput) -> Launched:
        group = self._check(batch)
        slots, texts = group.slots.tolist(), {b"": self._empty_text}
        for start in group.starts:
            self._begin(slots[start.sequence], start.params, texts)
        alike = defaultdict[object, list[int]](list)
        for slot in filter(self._canvases.__contains__, slots):
            alike[self._canvases[slot].latents.shape if self._batches else slot].append(slot)
        for together in alike.values():
            self._step(together)
        reported = group.slots[batch.logit_rows > 0].tolist()
        drawn = tuple(filter(None, map(self._report, range(len(reported)), reported)))
        return Launched.on(self._platform, ForwardOutput(batch.meta.batch_id, images=drawn))

    def _check(self, batch: ForwardInput) -> Diffusion:
        if (group := batch.diffusion) is None:
            raise ProtocolError("this model only draws images")
        known = self._canvases.keys() | self._faults.keys()
        known |= {group.slots.item(start.sequence) for start in group.starts}
        if not known.issuperset(group.slots.tolist()):
            raise ProtocolError("a sequence's slot holds no image")
        return group

    def _begin(
        self, slot: int, diffusion_params: DiffusionParams, texts: dict[bytes, Text]
    ) -> None:
        """Prompts are shared only within a step, so time tells nothing of another tenant's."""
        self._faults.pop(slot, None)
        with self._isolated(slot):
            for prompt in diffusion_params.prompts:
                if prompt not in texts:
                    texts[prompt] = self._family.encode(self._family.diffusion_info.clean(prompt))
            self._canvases[slot] = self._family.begin(
                diffusion_params, [texts[p] for p in diffusion_params.prompts]
            )

    def _step(self, slots: list[int]) -> None:
        predictions = None
        if len(slots) > 1:
            with suppress(Exception):  # Each then tries alone, and only the guilty fail.
                predictions = self._predict(slots)
        for index, slot in enumerate(slots):
            with self._isolated(slot):
                canvas = self._canvases[slot]
                wanted, *unwanted = predictions[index] if predictions else self._predict([slot])[0]
                for negative in unwanted:
                    wanted = negative + canvas.diffusion_params.cfg_scale * (wanted - negative)
                canvas.latents = check_finite(self._family.advance(canvas, wanted))
                canvas.step += 1

    def _predict(self, slots: list[int]) -> tuple[Tensor, ...]:
        """For each image, an entry for each of its texts."""
        canvases = [self._canvases[slot] for slot in slots]
        with ImageByImage() if self._platform.recorded else nullcontext():
            predictions = self._family.predict([(c, text) for c in canvases for text in c.texts])
        return predictions[:, None].split_with_sizes([len(canvas.texts) for canvas in canvases])

    def _report(self, row: int, slot: int) -> DiffusionOutput | None:
        canvas = self._canvases.get(slot)
        if canvas and canvas.step == canvas.diffusion_params.steps:
            with self._isolated(slot):
                del self._canvases[slot]
                return DiffusionOutput(row, self._family.finish(canvas))
        return DiffusionOutput(row, fault=self._faults[slot]) if slot in self._faults else None

    @contextmanager
    def _isolated(self, slot: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._canvases.pop(slot, None)
            self._faults[slot] = self._explain(error)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, WorkerError):
            return str(error)
        if is_out_of_memory(error):
            return _OUT_OF_MEMORY
        traceback.print_exc()
        self._platform.runtime.synchronize()  # A device that has faulted raises again.
        return f"the image failed: {error}"
