"""How each family turns an image into encoder inputs, exactly as transformers' processor does.

That processor imports torch, and needs the pixels before it can count tokens.
"""

import math
from abc import abstractmethod
from typing import ClassVar, Literal, NamedTuple, Self

from PIL import Image
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from onward_protocol.errors import OnwardError
from onward_protocol.hub.image_settings import read_image_settings
from onward_protocol.hub.model_files import ModelFiles, first_fault, read_json

MAX_GRID_TOKENS = 3072
"""The tower's work grows with their square. A 1920 by 1080 screenshot still keeps its size."""
LOW_DETAIL_TOKENS = 256
_LONGEST_TILED_EDGE = 4096

Size = tuple[int, int]
"""Width and height."""
Box = tuple[int, int, int, int]


class ImageLayout(NamedTuple):
    """How one image is resized and tiled, known from its size alone."""

    sizes: list[Size]
    """The image is resized to each in turn."""
    boxes: list[Box]
    """Parts of the last but one, which are encoded before the whole of the last."""
    text: str
    """What stands for it in the prompt, with one image token for each input."""
    grid: Size
    """Each input's tokens."""
    resample: Image.Resampling

    @property
    def inputs(self) -> int:
        return len(self.boxes) + 1

    @property
    def nbytes(self) -> int:
        return 3 * self.inputs * math.prod(self.sizes[-1])

    def apply(self, image: Image.Image) -> list[Image.Image]:
        for size in self.sizes[:-1]:
            image = image.resize(size, self.resample)
        return [*map(image.crop, self.boxes), image.resize(self.sizes[-1], self.resample)]


def _setting(default: int | None, *paths: str) -> int:
    choices = AliasChoices(*(AliasPath(*path.split(".")) for path in paths))
    return Field(default, gt=0, validation_alias=choices)  # type: ignore[return-value]


class ImageProcessor(BaseModel):
    """Its fields come from config.json and from the image processor's settings."""

    architectures: ClassVar[tuple[str, ...]]
    """As config.json names them. Every direct subclass in this file is found by them."""
    has_grid_positions: ClassVar[bool] = False

    image_token_id: int
    resample: Image.Resampling
    do_resize: Literal[True] = True

    @abstractmethod
    def lay_out(self, size: Size, token: str, *, low_detail: bool) -> ImageLayout: ...


class Tiles(ImageProcessor):
    """SmolVLM reads an image in square tiles, and then the whole of it as one more."""

    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")

    image_token_id: int = 128257
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_image_splitting: bool = True
    scale_factor: PositiveInt = 2
    longest_edge: int = _setting(1456, "size.longest_edge")
    side: int = _setting(364, "max_image_size.longest_edge")
    tower_side: int = _setting(224, "vision_config.image_size")
    patch: int = _setting(32, "vision_config.patch_size")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.side != self.tower_side or self.side // self.patch % self.scale_factor:
            raise ValueError("max_image_size, image_size and scale_factor do not fit together")
        if self.longest_edge > _LONGEST_TILED_EDGE:
            raise ValueError(f"size.longest_edge is over {_LONGEST_TILED_EDGE}")
        return self

    def lay_out(self, size: Size, token: str, *, low_detail: bool) -> ImageLayout:
        side, fence = self.side, "<fake_token_around_image>"
        scaled = _stretch(size, self.longest_edge, multiple=2)
        sizes, boxes, text = [scaled], [], ""
        if self.do_image_splitting and not low_detail and max(scaled) > side:
            width, height = _stretch(scaled, math.ceil(max(scaled) / side) * side, multiple=side)
            sizes.append((width, height))
            for row, top in enumerate(range(0, height, side), 1):
                for column, left in enumerate(range(0, width, side), 1):
                    boxes.append((left, top, left + side, top + side))
                    text += f"{fence}<row_{row}_col_{column}>{token}"
                text += "\n"
            text += "\n"
        text += f"{fence}<global-img>{token}{fence}"
        tokens = side // self.patch // self.scale_factor
        return ImageLayout([*sizes, (side, side)], boxes, text, (tokens, tokens), self.resample)


def _stretch(size: Size, longest: int, multiple: int) -> Size:
    """The shorter side is rounded up to a multiple."""
    ratio = size[0] / size[1]
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(math.ceil(shorter / multiple) * multiple, 1)
    return (longest, shorter) if ratio >= 1 else (shorter, longest)


class Grid(ImageProcessor):
    """Qwen2.5-VL reads an image whole, at about its own size."""

    architectures = ("Qwen2_5_VLForConditionalGeneration",)
    has_grid_positions = True

    image_token_id: int = 151655
    resample: Image.Resampling = Image.Resampling.BICUBIC
    least: int = _setting(56 * 56, "min_pixels", "size.shortest_edge", "size.min_pixels")
    most: int = _setting(28 * 28 * 1280, "max_pixels", "size.longest_edge", "size.max_pixels")
    patch: int = _setting(14, "vision_config.patch_size")
    merge: int = _setting(2, "vision_config.spatial_merge_size")

    def lay_out(self, size: Size, token: str, *, low_detail: bool) -> ImageLayout:
        unit, area = self.patch * self.merge, math.prod(size)
        most = min(self.most, unit**2 * (LOW_DETAIL_TOKENS if low_detail else MAX_GRID_TOKENS))
        least = min(self.least, most)
        across, down = (round(length / unit) for length in size)
        if across * down * unit**2 > most:
            across, down = (max(int(length / math.sqrt(area / most) / unit), 1) for length in size)
        elif across * down * unit**2 < least:
            across, down = (math.ceil(length * math.sqrt(least / area) / unit) for length in size)
        return ImageLayout([(across * unit, down * unit)], [], token, (across, down), self.resample)


def find_image_processor(files: ModelFiles) -> ImageProcessor | None:
    """None for a model that takes no images."""
    config = read_json(files.require("config.json"))
    name = next(iter(config.get("architectures") or ()), None)
    kinds = (kind for kind in ImageProcessor.__subclasses__() if name in kind.architectures)
    if not (kind := next(kinds, None)):
        return None
    try:
        return kind.model_validate(config | read_image_settings(files))
    except ValidationError as error:
        field, reason = first_fault(error)
        raise OnwardError(
            f"{field} in the image settings of {files.name} is not supported: {reason}"
        ) from None
