"""A mixture of experts: a router sends each token through a few of many gated MLPs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onward_worker.kernels import expert_ops, ops
from onward_worker.kernels.expert_ops import Routes, Routing
from onward_worker.kernels.operands import Weight
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.layers.dense import ActivationName, Product, pack, read_vector
from onward_worker.layers.formats import Kind


class ExpertStyle(NamedTuple):
    experts: int
    width: int
    inner: int
    activation: ActivationName
    routing: Routing


class Router(nn.Module):
    """In float32 whatever the model's precision, because one changed choice is a large error."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, style: ExpertStyle, corrected: bool = False
    ) -> None:
        super().__init__()
        if (key := (name, None)) not in checkpoint.packed:
            matrix = checkpoint.read(f"{name}.weight", style.experts, style.width).clone()
            checkpoint.packed[key] = ops.pack_weight(matrix, None, False, torch.float32)
        self._logits, self._routing = Product(checkpoint.packed[key]), style.routing
        self._correction = (
            read_vector(checkpoint, f"{name}.e_score_correction_bias", style.experts)
            if corrected
            else torch.zeros(style.experts, device=checkpoint.device)
        )

    def forward(self, x: Tensor) -> Routes:
        exact = x if x.dtype == torch.float32 else x.float()  # A recording allows no conversion.
        return expert_ops.route(self._logits(exact), self._correction, self._routing)


class Experts(nn.Module):
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        style: ExpertStyle,
        router: Router,
        load: Tensor,
        shared: Callable[[Tensor], Tensor] | None = None,
        stacks: tuple[str, str] = ("gate_up_proj", "down_proj"),
    ) -> None:
        """A checkpoint has either the `stacks`, or tensors for each expert under its number."""
        super().__init__()
        self._router, self._load, self._shared = router, load, shared
        gate_up, down = ([f"{name}.{stack}"] for stack in stacks)
        if gate_up[0] not in checkpoint:
            experts = [f"{name}.{index}" for index in range(style.experts)]
            gate_up = [f"{e}.{part}_proj.weight" for e in experts for part in ("gate", "up")]
            down = [f"{e}.down_proj.weight" for e in experts]
        count, width, inner, activation, _ = style
        self.stacks = (
            _stack(checkpoint, gate_up, (count, 2 * inner, width), "gated", activation),
            _stack(checkpoint, down, (count, width, inner), "down"),
        )

    def forward(self, x: Tensor) -> Tensor:
        experts, shares = self._router(x)
        routes, rows = expert_ops.sort_routes(experts, self._load), x
        for stack in self.stacks:
            rows = expert_ops.expert_linear(rows, stack, routes)
        shared = self._shared(x) if self._shared else None
        return expert_ops.combine_experts(rows, routes.places, shares, shared)


def _stack(
    checkpoint: Checkpoint,
    names: list[str],
    shape: tuple[int, int, int],
    kind: Kind,
    activation: ActivationName | None = None,
) -> Weight:
    bits = getattr(checkpoint.bits, kind)
    if (key := (names[0], bits)) not in checkpoint.packed:
        each = shape if len(names) == 1 else (shape[0] * shape[1] // len(names), shape[2])
        parts = [checkpoint.read(name, *each) for name in names]
        # Integer weights are a new copy, so what they are packed from need not last.
        stack = parts[0] if bits and len(parts) == 1 else torch.cat(parts).view(shape)
        checkpoint.packed[key] = pack(checkpoint, stack, None, kind, activation)
    return checkpoint.packed[key]
