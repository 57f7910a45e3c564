"""``make_private``: the user runs the loop, and dp-gate meters it."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dp_gate.artifacts import StoredModel
from dp_gate.errors import DpGateError, InputError, UnsoundError
from dp_gate.gate.grant import TRAINING, Grant
from dp_gate.noise import Noise
from dp_gate.training import distributed
from dp_gate.training.batches import Batch, Features, Loss, Part, Units, leaves
from dp_gate.training.module_checks import Objective
from dp_gate.training.optimizer import MeteredOptimizer, check_optimizer
from dp_gate.training.recorder import Hook, Recorder
from dp_gate.training.start import AuditGrant, Recipe, Started, start
from dp_gate.training.weights import M


class LoopOptimizer(MeteredOptimizer):
    """Takes exactly one step on each batch that it draws."""

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        started: Started,
        recipe: Recipe,
        noise: Noise,
        grant: Grant,
    ) -> None:
        super().__init__(optimizer, module, started.settings, noise, grant.check_lease)
        self._started = started
        self._objective = recipe.objective
        self._units = Units(0 if started.table is None else len(started.table), started.units)
        self._drawn: tuple[Part, Batch] | None = None
        self._recorder = Recorder(module, batch_first=recipe.batch_first)
        self._handles = [
            module.register_forward_pre_hook(Hook(self._on_input), with_kwargs=True),
            module.register_forward_hook(Hook(self._on_output)),
        ]
        self._criterion_unused = False
        if isinstance(criterion := recipe.objective.loss, nn.Module):
            self._handles.append(criterion.register_forward_hook(Hook(self._on_criterion)))

    def draw(self) -> tuple[Any, Any]:
        """The next Poisson sample. An empty one is rows of zeros, whose gradient is dropped."""
        self.require_steps_left()
        if self._drawn is not None:
            raise UnsoundError(
                "the sampling changed: a batch was drawn and no step was taken on it. Choosing "
                "among batches is not the Poisson sampling that was charged; step on every one."
            )
        part = self._units.whole(self.sample(self._units.count))
        table, batch = self._started.table, self._started.blank
        if table is not None and len(part.rows):
            batch = table.take(part.rows)
        if batch is None:
            raise DpGateError("there is no row to tell a batch's shape from; pass example=")
        self._drawn = part, batch.to(self._parameters[0].device)
        self._criterion_unused = isinstance(self._objective.loss, nn.Module)
        self._recorder.forget()
        given = self._drawn[1].map(torch.clone)
        return given.inputs, given.targets

    def clip_and_accumulate(self) -> None:
        if self._drawn is None:
            raise UnsoundError(
                "the sampling changed: each step needs a new batch from make_private's loader"
            )
        part, batch = self._drawn
        gradients = self._recorder.collect(len(batch) if self._objective.reduction == "mean" else 1)
        if not gradients.parts:
            raise UnsoundError("there is no gradient: call loss.backward() before each step()")
        if self._criterion_unused:
            raise UnsoundError(
                "the loop does not use the criterion that make_private checked; pass it the one "
                "that the loop uses"
            )
        if len(part.rows):
            self.accumulate(gradients, part.sizes)
        self._drawn = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        if not self.steps_left:
            self._unhook()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._recorder.forget()
        super().zero_grad(set_to_none)

    def export(self, model: object) -> bytes:
        data = super().export(model)
        self._unhook()
        return data

    def _unhook(self) -> None:
        self._recorder.cleanup()
        self._module.zero_grad()  # After backward() and before step(), they have had no noise.
        for handle in self._handles:
            handle.remove()

    def _on_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recorder.rows = None
        if self._drawn is not None and torch.is_grad_enabled():
            batch = self._drawn[1]
            drawn = leaves(batch.inputs)
            given = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
            if given and all(any(_same(value, own) for own in drawn) for value in given):
                self._recorder.rows = len(batch)

    def _on_output(self, *_: object) -> None:
        self._recorder.rows = None

    def _on_criterion(self, *_: object) -> None:
        self._criterion_unused = False


def _same(given: Tensor, drawn: Tensor) -> bool:
    if given.shape != drawn.shape:
        return False
    drawn = drawn.to(given)
    return bool(((given == drawn) | (given.isnan() & drawn.isnan())).all())


class Loader:
    """Yields (inputs, targets). Its passes share out the granted steps; one more pass raises."""

    __slots__ = ("_epochs", "_optimizer", "_steps")

    def __init__(self, optimizer: LoopOptimizer, epochs: int) -> None:
        self._optimizer = optimizer
        self._steps = optimizer.steps_left
        self._epochs = epochs

    def __len__(self) -> int:
        """The batches in the longest pass."""
        return -(-self._steps // self._epochs)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        self._optimizer.require_steps_left()
        taken = self._steps - self._optimizer.steps_left
        epoch = -(-(taken + 1) * self._epochs // self._steps)
        for _ in range(taken, epoch * self._steps // self._epochs):
            yield self._optimizer.draw()

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__slots__:
            raise UnsoundError(f"{name} cannot be set: the release is charged for its sampling")
        super().__setattr__(name, value)


def make_private(
    grant: Grant,
    module: M,
    optimizer: Optimizer,
    *,
    features: Features,
    criterion: Loss,
    loss_reduction: Literal["mean", "sum"] | None = None,
    epochs: int = 1,
    warm_start: bool | StoredModel = False,
    public_weights: str | None = None,
    example: pd.DataFrame | None = None,
    batch_first: bool = True,
    noise: Noise | None = None,
) -> tuple[M, LoopOptimizer, Loader]:
    """The module, optimizer and loader for an Opacus loop, held to what ``grant`` is charged for::

        model, optimizer, loader = training.make_private(
            grant, model, optimizer, features=encode, criterion=criterion
        )
        for inputs, targets in loader:
            optimizer.zero_grad()
            criterion(model(inputs), targets).backward()
            optimizer.step()
        grant.publish(model)

    Args:
        criterion: The loop's loss, which is checked with the module.
        loss_reduction: How it reduces the rows. By default its ``reduction``, or else "mean".
        epochs: The passes over the loader among which the granted steps are shared out.

    The other arguments are those of ``fit``. Batches arrive on the module's device.
    """
    noise = Noise() if noise is None else noise
    reduction: Any = loss_reduction or getattr(criterion, "reduction", "mean")

    def rehearse(_: nn.Module) -> None:
        check_optimizer(optimizer, module)
        if distributed.is_shared(grant):
            raise UnsoundError("make_private runs in one process; under torchrun, use fit")
        if reduction not in ("mean", "sum"):
            raise InputError(f'loss_reduction must be "mean" or "sum", not {reduction!r}')
        steps = getattr(grant.mechanism(TRAINING), "steps", 1)
        if type(epochs) is not int or not 1 <= epochs <= steps:
            raise InputError(f"epochs must be from 1 to the {steps:,} granted steps: {epochs!r}")

    recipe = Recipe(
        features=features,
        objective=Objective(criterion, reduction),
        example=example,
        batch_first=batch_first,
    )
    started = start(
        grant,
        module,
        recipe,
        rehearse=rehearse,
        device=None,
        warm_start=warm_start,
        public_weights=public_weights,
        noise=noise,
    )
    if isinstance(grant, AuditGrant):
        started = grant.observe(module, optimizer, recipe, started)
    metered = LoopOptimizer(optimizer, module, started, recipe, noise, grant)
    grant.trained(metered.export)
    return module, metered, Loader(metered, epochs)
