"""The operations of a mixture of experts, each with its portable version. None reads the device.

Each token makes a few choices of expert. The choices are sorted by expert into rows, every run of
rows is multiplied by its expert's weights, and each token's rows are then added up.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onward_worker.kernels import ops
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import Weight

_TILES_AT_ONCE = 16
"""Each takes a copy of its expert's weights."""


@dataclass(frozen=True)
class Routing:
    choices: int
    normalised: bool = True
    """Whether a token's shares add up to `scale`."""
    scale: float = 1.0
    sigmoid: bool = False
    """Otherwise the scores are a softmax."""
    groups: int = 1
    kept_groups: int = 1
    """Experts are chosen from this many groups: those whose two best add up to the most."""


class Routes(NamedTuple):
    """Both are [tokens, choices]."""

    experts: Tensor
    shares: Tensor


@dataclass(frozen=True)
class SortedRoutes:
    places: Tensor
    """[tokens, choices]: each choice's row."""
    tokens: Tensor
    """Each row's token, in the same shape."""
    tiles: Tensor
    """An expert, a first row and a number of rows, which may be 0, for each piece of the work."""
    height: int
    """No tile has more rows."""


def most_tiles(rows: int, experts: int, height: int) -> int:
    return min(rows, experts + rows // height)


@Operation
def route(logits: Tensor, correction: Tensor, routing: Routing) -> Routes:
    """From a router's float32 logits. `correction` moves the choice, but not the shares.

    A token's experts exist and differ even if its logits are not finite.
    """
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    keys = scores + correction
    if routing.kept_groups < routing.groups:
        groups = torch.unflatten(keys, 1, (routing.groups, -1))
        ranks = groups.topk(2).values.sum(2).argsort(descending=True).argsort()
        groups.masked_fill_(ranks[:, :, None] >= routing.kept_groups, -torch.inf)
    experts = keys.topk(routing.choices).indices
    shares = scores.gather(1, experts)
    if routing.normalised:
        shares /= shares.sum(1, keepdim=True) + 1e-20
    return Routes(experts.int(), shares * routing.scale)


@Operation
def sort_routes(experts: Tensor, load: Tensor) -> SortedRoutes:
    """Rows go by expert, and then by token. Adds each expert's number of rows to `load`."""
    chosen = experts.flatten()
    counts = torch.zeros_like(load).index_add_(0, chosen, torch.ones_like(chosen))
    load += counts
    height = len(chosen) // len(load) + 1
    needed = (counts + height - 1) // height
    tile = torch.arange(most_tiles(len(chosen), len(load), height), device=load.device)
    expert = (needed.cumsum(0)[:-1] <= tile[:, None]).sum(1)
    done = (tile - (needed.cumsum(0) - needed)[expert]) * height
    first, left = (counts.cumsum(0) - counts)[expert] + done, counts[expert] - done
    tiles = torch.stack([expert, first, left.clamp(0, height)], dim=1)
    order = chosen.argsort(stable=True)
    places, tokens = order.argsort().view_as(experts), order.view_as(experts) // experts.shape[1]
    return SortedRoutes(places.int(), tokens.int(), tiles.int(), height)


@Operation
def expert_linear(x: Tensor, weight: Weight, routes: SortedRoutes) -> Tensor:
    """The sorted rows, as [tokens, choices, outputs]. `x` is such rows too, or one for each token.

    `weight` was packed from a stack with a matrix for each expert.
    """
    rows = (x[routes.tokens] if x.ndim == 2 else x).flatten(0, 1)
    rows = functional.pad(rows, (0, 0, 0, 1))  # The spare row fills the tiles up.
    out = rows.new_empty(len(rows), weight.matrix.shape[1])
    offsets = torch.arange(routes.height, device=x.device)
    for start in range(0, len(routes.tiles), _TILES_AT_ONCE):
        expert, first, count = routes.tiles[start : start + _TILES_AT_ONCE].unbind(1)
        places = torch.where(offsets < count[:, None], first[:, None] + offsets, len(rows) - 1)
        out[places] = rows[places] @ weight.matrix[expert].mT
    return ops.activate(out[:-1].view(*routes.places.shape, out.shape[1]), weight)


@Operation
def combine_experts(rows: Tensor, places: Tensor, shares: Tensor, shared: Tensor | None) -> Tensor:
    """Each token's sorted rows, weighted by their shares, plus its row of `shared`."""
    sums = (rows.flatten(0, 1)[places] * shares[:, :, None]).sum(1)
    return (sums if shared is None else sums + shared).to(rows.dtype)
