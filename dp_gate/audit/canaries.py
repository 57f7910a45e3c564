"""Canaries: extra units that a coin puts in or leaves out, built to be as visible as any can be.

A row with random values and a random label leaves no trace in a small model, even with no noise.
So each canary gets weights that no other row touches, as a rare id has in an embedding table.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from opacus.layers.dp_rnn import RNNLinear
from torch import Tensor, nn
from torch.optim import Optimizer

from dp_gate.audit.evidence import Mask
from dp_gate.audit.rows import Indices, numbered
from dp_gate.errors import InputError
from dp_gate.training.batches import Batch, Part, Units, leaves, map_leaves
from dp_gate.training.optimizer import trainable
from dp_gate.training.recorder import Hook, Recorder
from dp_gate.training.start import Recipe, Started

_MAX_WIDTH = 32
_PUSH = 1000  # times the clipping norm, so that the row's own gradient is lost beside it
_GAIN = 4  # A larger feature would let the noise saturate the loss, and the gradient vanish.


@dataclass(frozen=True, repr=False)
class Flock:
    """Canaries of one kind: the rows that each is made of, and its coin."""

    part: Part
    members: Mask

    @property
    def sizes(self) -> Indices:
        assert self.part.sizes is not None
        return self.part.sizes

    @property
    def canary_of_row(self) -> Indices:
        return np.repeat(np.arange(len(self.members)), self.sizes)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """What is drawn once and holds for every run of an audit."""

    gradient: Flock
    """Copies of units, whose whole clipped gradient falls on one weight of their own."""
    feature: Flock
    """Copies of units, with a rare label and a feature of their own."""
    ordinary: Flock
    """Units as they are."""
    seed: int

    @classmethod
    def draw(cls, groups: Indices, canaries: int, random: np.random.Generator) -> "Plan":
        """``groups`` numbers the rows that go in or out together."""
        index = Units(len(groups), groups)
        order = random.permutation(index.count)
        ordinary, rest = np.split(order, [min(canaries, index.count // 2)])

        def flock(chosen: Indices) -> Flock:
            return Flock(index.whole(chosen), random.random(len(chosen)) < 0.5)

        return cls(
            gradient=flock(random.choice(rest, canaries)),
            feature=flock(random.choice(rest, canaries)),
            ordinary=flock(ordinary),
            seed=int(random.integers(2**63)),
        )


class Planted:
    """One run's canaries, from before its first step until it has been attacked."""

    table: Batch
    """The audit's rows, with no canary."""
    queries: Batch
    """A row of each feature canary."""
    weights: nn.Embedding
    """Row i has the weight of gradient canary i, and then those of feature canary i."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.evidence = torch.zeros(len(plan.gradient.members), dtype=torch.float64)
        """The log-likelihood ratio of each gradient canary, given every step's noisy gradient."""
        self.tags: Tensor | None = None
        """For each row of the batch: i + 1 for gradient canary i, −(i + 1) for a feature one."""
        self._asked, self._strength = False, 1.0

    def plant(
        self, module: nn.Module, optimizer: Optimizer, recipe: Recipe, started: Started
    ) -> Started:
        assert started.table is not None
        self.table, self._settings = started.table, started.settings
        self._axis = 0 if recipe.batch_first else 1
        self._extend(module, optimizer)

        plan, table = self.plan, started.table
        owners = np.arange(len(table)) if started.units is None else started.units
        labels = _rare_labels(table, len(plan.feature.members), plan.seed)
        firsts = plan.feature.part.rows[np.cumsum(plan.feature.sizes) - plan.feature.sizes]
        self.queries = _mixed(table, firsts, labels).map(torch.nan_to_num)

        left_out = plan.ordinary.part.rows[~plan.ordinary.members[plan.ordinary.canary_of_row]]
        kept = np.setdiff1d(np.arange(len(table)), left_out)
        parts = [(kept, kept, np.zeros(len(kept), np.int64))]
        for flock, sign in ((plan.gradient, 1), (plan.feature, -1)):
            inside = flock.members[flock.canary_of_row]
            rows, canaries = flock.part.rows[inside], flock.canary_of_row[inside]
            parts.append((rows, rows if sign > 0 else labels[canaries], sign * (canaries + 1)))
        inputs, targets, tags = map(np.concatenate, zip(*parts, strict=True))
        whole = _mixed(table, inputs, targets)
        # A copy of a unit is a new unit, so the tag is part of the key.
        units = None if started.units is None else numbered(tags * len(table) + owners[inputs])
        tagged = _Tagged(whole.inputs, whole.targets, torch.from_numpy(tags), self)
        return replace(started, table=tagged, units=units)

    @contextmanager
    def asking(self, canaries: Indices | None, strength: float = 1.0) -> Iterator[None]:
        """Give the rows of a query the features of these canaries, or none."""
        self.tags = None if canaries is None else -torch.from_numpy(canaries) - 1
        self._asked, self._strength = True, strength
        try:
            yield
        finally:
            self.tags, self._asked, self._strength = None, False, 1.0

    def _extend(self, module: nn.Module, optimizer: Optimizer) -> None:
        """Give the last layer one more input for each canary, with weights that start at 0."""
        like = trainable(module)[0]
        layer, outputs = _last_layer(module, self.table.take(np.arange(2)).to(like.device))
        width = min(outputs, _MAX_WIDTH)
        spread = torch.eye(width)
        if width < outputs:
            seeded = torch.Generator().manual_seed(self.plan.seed)
            spread = torch.randn(width, outputs, generator=seeded) / math.sqrt(width)
        self._spread = (spread * _GAIN * max(1.0, self._settings.max_grad_norm)).to(like)
        zeros = like.new_zeros(len(self.evidence), 1 + width)
        self.weights = nn.Embedding(len(zeros), 1 + width, _weight=zeros)
        layer.add_module("_dp_gate_canaries", self.weights)
        layer.register_forward_hook(Hook(self._add_features))
        # In a group that exists, so that they follow its learning rate and its scheduler.
        optimizer.param_groups[-1]["params"].append(self.weights.weight)
        if isinstance(optimizer, torch.optim.Adagrad):  # It fills in its state when it is built.
            optimizer.state[self.weights.weight].update(
                step=torch.tensor(0.0), sum=torch.zeros_like(zeros)
            )
        optimizer.register_step_pre_hook(self._watch_step)

    def _add_features(self, _: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
        if self.tags is None or not (self._asked or torch.is_grad_enabled()):
            return None
        tags = self.tags.to(output.device)
        if output.dim() < 2 + self._axis or output.shape[self._axis] != len(tags):
            return None  # An empty sample's stand-in row, whose gradient is dropped.
        ids = (tags.abs() - 1).clamp(min=0)
        own = self.weights(ids[None] if self._axis else ids).reshape(len(tags), -1)
        pushed = own[:, :1] * (tags > 0)[:, None]
        if pushed.requires_grad:
            pushed.register_hook(partial(torch.full_like, fill_value=-self._push))
        offsets: Tensor = (own[:, 1:] * (tags < 0)[:, None]) @ self._spread + 0 * pushed
        shape = [1] * (output.dim() - 1) + [output.shape[-1]]
        shape[self._axis] = len(tags)
        return output + self._strength * offsets.view(shape)

    @property
    def _push(self) -> float:
        return _PUSH * max(1.0, self._settings.max_grad_norm)

    def _watch_step(self, *_: object) -> None:
        """A member's weight sees N(1, σ²) with chance q, and otherwise N(0, σ²) like the rest."""
        settings, gradient = self._settings, self.weights.weight.grad
        assert gradient is not None
        seen = gradient.to_dense()[:, 0].cpu().double() * -settings.divisor / settings.max_grad_norm
        rate, noise = settings.mechanism.sample_rate, max(settings.mechanism.noise_multiplier, 1e-6)
        unsampled = torch.tensor(1 - rate, dtype=torch.float64).log()
        self.evidence += torch.logaddexp(unsampled, math.log(rate) + (seen - 0.5) / noise**2)


@dataclass(frozen=True, repr=False)
class _Tagged(Batch):
    """A table that tells which canaries each batch holds, so the inputs keep their form."""

    tags: Tensor
    planted: Planted

    def take(self, rows: Indices) -> Batch:
        self.planted.tags = self.tags[torch.from_numpy(rows)]
        return super().take(rows)

    def to(self, device: torch.device) -> Batch:
        moved = super().to(device)
        return replace(self, inputs=moved.inputs, targets=moved.targets)


def _mixed(table: Batch, inputs: Indices, targets: Indices) -> Batch:
    """The inputs of some rows with the targets of others."""
    chosen = map_leaves(lambda tensor: tensor[torch.from_numpy(targets)], table.targets)
    return Batch(table.take(inputs).inputs, chosen)


def _rare_labels(table: Batch, count: int, seed: int) -> Indices:
    """Rows whose targets a model does not expect: a common label would have no gradient."""
    random, chances = np.random.default_rng(seed), np.ones(len(table))
    if targets := leaves(table.targets):
        values = targets[0].reshape(len(table), -1).double().numpy()
        _, label, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
        chances = np.isfinite(values).all(1) / counts[label.reshape(-1)] ** 2.0 + 1e-300
    return random.choice(len(table), count, p=chances / chances.sum())


def _last_layer(module: nn.Module, batch: Batch) -> tuple[nn.Module, int]:
    """The last layer to run whose gradient is taken by its own hook, and its output's width."""
    ran: list[tuple[nn.Module, int]] = []

    def note(layer: nn.Module, _: Any, output: Tensor) -> None:
        ran.append((layer, output.shape[-1]))

    handles = [layer.register_forward_hook(note) for layer in _standard_layers(module)]
    try:
        with torch.no_grad():
            batch.through(module)
    finally:
        for handle in handles:
            handle.remove()
    if not ran:
        raise InputError(
            f"canaries cannot be planted in this {type(module).__name__}: they need a standard "
            "layer, such as Linear or Embedding, outside any module that holds an nn.Parameter "
            "of its own. Move such parameters into a small module of their own."
        )
    return ran[-1]


def _standard_layers(module: nn.Module) -> Iterator[nn.Module]:
    if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
        if type(module) in Recorder.GRAD_SAMPLERS and not isinstance(module, RNNLinear):
            yield module
        return  # Opacus differentiates any other such module as a whole, row by row.
    for child in module.children():
        yield from _standard_layers(child)
