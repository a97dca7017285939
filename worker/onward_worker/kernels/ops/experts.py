"""The operations of a mixture of experts. None reads the device.

Each token makes a few choices of expert. The choices are sorted by expert into rows, every run of
rows is multiplied by its expert's weights, and each token's rows are then added up.
A rank may hold only some of the experts. Choices of the others make no rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import Shard, Weight
from onward_worker.kernels.ops.dense import activate

ELSEWHERE = -1
"""As a choice's row: another rank holds its expert."""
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
    """[tokens, choices]: each choice's row, or ELSEWHERE."""
    tokens: Tensor
    """Each row's token, in the same shape."""
    tiles: Tensor
    """For each piece of the work: a matrix of the stack, a first row and a count, perhaps 0."""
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
def choose_copies(experts: Tensor, copies: Tensor) -> Tensor:
    """Replaces each expert by an entry of its row of `copies`.

    The sum of a token's experts picks the column, so that nothing but the token decides.
    """
    return copies[experts, experts.sum(1, keepdim=True) % copies.shape[1]]


@Operation
def sort_routes(experts: Tensor, load: Tensor, held: Shard) -> SortedRoutes:
    """Rows for the `held` experts, by expert and then by token. `load` counts every choice."""
    chosen = experts.flatten()
    counts = torch.zeros_like(load).index_add_(0, chosen, torch.ones_like(chosen))
    load += counts
    counts, height = counts[held.start : held.stop], len(chosen) // len(load) + 1
    needed = (counts + height - 1) // height
    tile = torch.arange(most_tiles(len(chosen), held.size, height), device=load.device)
    expert = (needed.cumsum(0)[:-1] <= tile[:, None]).sum(1)
    done = (tile - (needed.cumsum(0) - needed)[expert]) * height
    first, left = (counts.cumsum(0) - counts)[expert] + done, counts[expert] - done
    tiles = torch.stack([expert, first, left.clamp(0, height)], dim=1)
    keys = (chosen - held.start) % len(load)  # The held ones come first.
    order = keys.argsort(stable=True)
    places = order.argsort().masked_fill(keys >= held.size, ELSEWHERE).view_as(experts)
    tokens = order.view_as(experts) // experts.shape[1]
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
    return activate(out[:-1].view(*routes.places.shape, out.shape[1]), weight)


@Operation
def combine_experts(rows: Tensor, places: Tensor, shares: Tensor, shared: Tensor | None) -> Tensor:
    """Each token's sorted rows, weighted by their shares, plus its row of `shared`."""
    weighted = rows.flatten(0, 1)[places] * shares[:, :, None]
    sums = weighted.masked_fill(places[:, :, None] == ELSEWHERE, 0).sum(1)
    return (sums if shared is None else sums + shared).to(rows.dtype)


@Operation
def replace_expert(stack: Weight, index: int, incoming: Weight) -> None:
    """In place. `incoming` was packed from a stack of one, and is used up."""
    stack.matrix[index] = incoming.matrix[0]
