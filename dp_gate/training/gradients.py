"""Per-unit gradients, kept as factors where multiplying them out is the slow part."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from dp_gate.training.batches import Indices

Change: TypeAlias = Callable[[Tensor], Tensor]


def _squares(tensor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(tensor.flatten(1), dim=1)
    return norms.square()


@dataclass(frozen=True, repr=False)
class Dense:
    """Unit n's gradient is Σₜ terms[n, t]."""

    terms: Tensor

    def map(self, change: Change) -> "Dense":
        return Dense(change(self.terms))

    def dense(self) -> Tensor:
        return self.terms[:, 0] if self.terms.shape[1] == 1 else self.terms.sum(1)

    def squared_norms(self, squares_of: Change) -> Tensor:
        return squares_of(self.terms if self.terms.shape[1] == 1 else self.dense())

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.view(-1).addmv_(self.dense().flatten(1).T, weights)

    def floats_per_row(self) -> int:
        return self.terms[0].numel()


@dataclass(frozen=True, repr=False)
class Outer:
    """A Linear weight: unit n's gradient is Σₜ backprops[n, t] ⊗ inputs[n, t]."""

    backprops: Tensor
    inputs: Tensor

    def map(self, change: Change) -> "Outer":
        return Outer(change(self.backprops), change(self.inputs))

    def dense(self) -> Tensor:
        return self.backprops.mT @ self.inputs

    def squared_norms(self, squares_of: Change) -> Tensor:
        _, terms, fan_out = self.backprops.shape
        if terms == 1:
            return squares_of(self.backprops) * squares_of(self.inputs)
        if 4 * terms * terms > fan_out * self.inputs.shape[2]:
            squares = _squares(self.dense())
        else:
            # ‖Σₜ gₜ ⊗ aₜ‖² = Σₛₜ (gₛ·gₜ)(aₛ·aₜ). In float32, terms that cancel would hide it.
            g, a = self.backprops.double(), self.inputs.double()
            squares = ((g @ g.mT) * (a @ a.mT)).sum((1, 2)).clamp(min=0).to(self.inputs.dtype)
        return _with_round_off(squares, self.backprops.norm(dim=2) * self.inputs.norm(dim=2))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        g, a, scale = self.backprops, self.inputs, weights[:, None, None]
        g, a = (g * scale, a) if g.shape[2] < a.shape[2] else (g, a * scale)
        total.addmm_(g.flatten(0, 1).T, a.flatten(0, 1))

    def floats_per_row(self) -> int:
        return self.backprops[0].numel() + self.inputs[0].numel()


@dataclass(frozen=True, repr=False)
class Lookup:
    """An embedding table: unit n's gradient has backprops[n, t] added to row ids[n, t]."""

    backprops: Tensor
    ids: Tensor
    table_rows: int

    def map(self, change: Change) -> "Lookup":
        return Lookup(change(self.backprops), change(self.ids), self.table_rows)

    def dense(self) -> Tensor:
        return self._added_up(self.ids, self.table_rows)

    def squared_norms(self, squares_of: Change) -> Tensor:
        terms = self.ids.shape[1]
        if terms == 1:
            return squares_of(self.backprops)
        # The gradients of an id that a unit repeats add up before they are squared.
        ordered, order = self.ids.sort(dim=1)
        ranks = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
        slots = torch.empty_like(ranks).scatter_(1, order, ranks)
        return _with_round_off(_squares(self._added_up(slots, terms)), self.backprops.norm(dim=2))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        weighted = self.backprops * weights[:, None, None]
        total.index_add_(0, self.ids.flatten(), weighted.flatten(0, 1))

    def floats_per_row(self) -> int:
        return 2 * self.backprops[0].numel()

    def _added_up(self, slots: Tensor, size: int) -> Tensor:
        units, _, width = self.backprops.shape
        index = slots + size * torch.arange(units, device=slots.device)[:, None]
        sums = self.backprops.new_zeros(units * size, width)
        sums.index_add_(0, index.flatten(), self.backprops.flatten(0, 1))
        return sums.view(units, size, width)


Gradient: TypeAlias = Dense | Outer | Lookup


def _with_round_off(squares: Tensor, term_norms: Tensor) -> Tensor:
    """Terms are scaled before they are summed, so huge ones that cancel leave round-off behind."""
    return (squares.sqrt() + 4 * torch.finfo(squares.dtype).eps * term_norms.sum(1)).square()


def joined(uses: Sequence[Gradient]) -> Gradient:
    """The gradient of a parameter that was used several times, to be clipped as one."""
    if len(uses) == 1:
        return uses[0]
    outers = [use for use in uses if isinstance(use, Outer)]
    if len(outers) == len(uses):
        backprops = torch.cat([use.backprops for use in outers], 1)
        return Outer(backprops, torch.cat([use.inputs for use in outers], 1))
    lookups = [use for use in uses if isinstance(use, Lookup)]
    if len(lookups) == len(uses):
        backprops = torch.cat([use.backprops for use in lookups], 1)
        return Lookup(backprops, torch.cat([use.ids for use in lookups], 1), lookups[0].table_rows)
    return Dense(sum((use.dense() for use in uses[1:]), uses[0].dense())[:, None])


class Gradients:
    """The gradients of one physical batch, for every parameter that it reached."""

    def __init__(self, parts: Mapping[nn.Parameter, Gradient]) -> None:
        self.parts = parts

    def norms(self) -> Tensor:
        squares_of = cache(_squares)  # A layer's weight and bias share their backprops.
        squares = [part.squared_norms(squares_of) for part in self.parts.values()]
        return sum(squares[1:], squares[0]).sqrt()

    def add_weighted(self, totals: Mapping[nn.Parameter, Tensor], weights: Tensor) -> None:
        for parameter, part in self.parts.items():
            part.add_to(totals[parameter], weights)

    def add_clipped(
        self, totals: Mapping[nn.Parameter, Tensor], bound: float, sizes: Indices | None
    ) -> None:
        """Add each unit's gradient, cut to a norm of ``bound``. ``sizes`` groups rows in units."""
        if not self.parts:
            return
        units = self if sizes is None else self.finite()[0]._grouped(sizes)
        units, norms = units.finite()
        units.add_weighted(totals, (bound / (norms * (1 + 1e-6))).clamp(max=1))

    def finite(self) -> tuple["Gradients", Tensor]:
        """These gradients and their norms, with zero for each that holds NaN or an infinity."""
        norms = self.norms()
        if math.isfinite(norms.sum()):
            return self, norms
        bad = (~norms.isfinite()).nonzero()[:, 0]
        return self._map(lambda tensor: tensor.index_fill(0, bad, 0)), norms.index_fill(0, bad, 0)

    def first_row(self) -> "Gradients":
        return self._map(lambda tensor: tensor[:1])

    def _map(self, change: Change) -> "Gradients":
        return Gradients({parameter: part.map(change) for parameter, part in self.parts.items()})

    def _grouped(self, sizes: Indices) -> "Gradients":
        """Make the terms of a unit's rows the terms of one gradient, padded with zeros."""
        width = int(sizes.max())
        slots = torch.from_numpy(np.flatnonzero(np.arange(width) < sizes[:, None]))

        def group(tensor: Tensor) -> Tensor:
            padded = tensor.new_zeros(len(sizes) * width, *tensor.shape[1:])
            padded.index_copy_(0, slots.to(tensor.device), tensor)
            return padded.view(len(sizes), -1, *tensor.shape[2:])

        return self._map(group)


def zero_totals(parameters: Sequence[nn.Parameter]) -> tuple[Tensor, dict[nn.Parameter, Tensor]]:
    """One flat tensor for the sums of all gradients, and each parameter's view of it."""
    sizes = [parameter.numel() for parameter in parameters]
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    flat = torch.zeros(sum(sizes), dtype=dtype, device=parameters[0].device)
    views = zip(parameters, flat.split_with_sizes(sizes), strict=True)
    return flat, {parameter: view.view(parameter.shape) for parameter, view in views}
