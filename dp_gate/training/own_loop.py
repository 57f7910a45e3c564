"""``make_private``: the user runs the loop, and dp-gate meters it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dp_gate.artifacts import StoredModel
from dp_gate.errors import DpGateError, InputError, UnsoundError
from dp_gate.gate.grant import TRAINING, Grant
from dp_gate.noise import Noise
from dp_gate.training import distributed
from dp_gate.training.batches import Batch, Features, Loss, Part, Units, check_count, leaves
from dp_gate.training.guard import on_private_rows
from dp_gate.training.loop_loss import LoopLoss
from dp_gate.training.module_checks import Objective
from dp_gate.training.optimizer import MeteredOptimizer, check_optimizer
from dp_gate.training.recorder import Hook, Recorder
from dp_gate.training.start import AuditGrant, Recipe, Started, start
from dp_gate.training.unknown_ids import UnknownIds
from dp_gate.training.weights import M


class LoopOptimizer(MeteredOptimizer):
    """Takes exactly one step on each sample that it draws, once it has seen all its batches."""

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        started: Started,
        recipe: Recipe,
        noise: Noise,
        grant: Grant,
        batches_per_step: int,
    ) -> None:
        super().__init__(optimizer, module, started.settings, noise, grant.check_lease)
        self._started = started
        self._objective = recipe.objective
        self._units = Units(0 if started.table is None else len(started.table), started.units)
        self.batches_per_step = batches_per_step
        self._waiting: list[Part] = []
        self._drawn: tuple[Part, Batch] | None = None
        self._recorder = Recorder(module, batch_first=recipe.batch_first)
        self._unknown_ids = UnknownIds(module, self._recorder)
        self._loss = LoopLoss(recipe.objective, batch_first=recipe.batch_first)
        self._handles = [
            module.register_forward_pre_hook(Hook(self._on_input), with_kwargs=True),
            module.register_forward_hook(Hook(self._on_output)),
        ]

    def draw(self) -> tuple[Any, Any]:
        """A sample's next batch. An empty one is rows of zeros, whose gradient is dropped."""
        self.require_steps_left()
        if self._drawn is not None:
            raise UnsoundError(
                "the sampling changed: a batch was drawn and no step was taken on it. Choosing "
                "among batches is not the Poisson sampling that was charged; step on every one."
            )
        if self.sample_is_done():
            sample = self.sample(self._units.count)
            # Their number is fixed: a loop that counted them would learn the sample's size.
            shares = np.array_split(sample, self.batches_per_step)
            self._waiting = [self._units.whole(share) for share in shares]
        part = self._waiting.pop(0)
        table, batch = self._started.table, self._started.blank
        if table is not None and len(part.rows):
            batch = part.of(table)
        if batch is None:
            raise DpGateError("there is no row to tell a batch's shape from; pass example=")
        self._drawn = part, batch.to(self._parameters[0].device)
        self._recorder.forget()
        self._loss.forget()
        given = self._drawn[1].map(torch.clone)
        return given.inputs, given.targets

    def sample_is_done(self) -> bool:
        return not self._waiting

    def clip_and_accumulate(self) -> None:
        if self._drawn is None:
            raise UnsoundError(
                "the sampling changed: each step needs a new batch from make_private's loader"
            )
        part, batch = self._drawn
        gradients = self._recorder.collect(len(batch) if self._objective.reduction == "mean" else 1)
        if not gradients.parts:
            raise UnsoundError("there is no gradient: call loss.backward() before each step()")
        if len(part.rows):
            on_private_rows("the criterion", partial(self._loss.require_criterion, batch))
            self.accumulate(gradients, part)
        self._drawn = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        if not self.steps_left:
            self._unhook()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._recorder.forget()
        self._loss.forget_gradients()
        super().zero_grad(set_to_none)

    def export(self, model: object) -> bytes:
        data = super().export(model)
        self._unhook()
        return data

    def _unhook(self) -> None:
        self._recorder.cleanup()
        self._unknown_ids.cleanup()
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

    def _on_output(self, _: nn.Module, args: object, outputs: Any) -> Any:
        rows, self._recorder.rows = self._recorder.rows, None
        return None if rows is None else self._loss.watch(outputs)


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
        return -(-self._steps // self._epochs) * self._optimizer.batches_per_step

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        self._optimizer.require_steps_left()
        taken = self._steps - self._optimizer.steps_left
        epoch = -(-(taken + 1) * self._epochs // self._steps)
        left_after = self._steps - epoch * self._steps // self._epochs
        while self._optimizer.steps_left > left_after:
            yield self._optimizer.draw()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"make_private's loader has no {name}: the rows and their number are private. In "
            "place of BatchMemoryManager, pass batches_per_step= to make_private."
        )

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
    batches_per_step: int = 1,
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
        batches_per_step: Each sample comes as this many batches, to save memory. Call ``step()``
            after each; it changes the weights after the last, as with ``BatchMemoryManager``.

    The other arguments are those of ``fit``. Batches arrive on the module's device.
    """
    noise = Noise() if noise is None else noise
    reduction: Any = loss_reduction or getattr(criterion, "reduction", "mean")

    def rehearse(_: nn.Module) -> None:
        check_optimizer(optimizer, module)
        check_count("batches_per_step", batches_per_step)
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
    metered = LoopOptimizer(optimizer, module, started, recipe, noise, grant, batches_per_step)
    grant.trained(metered.export)
    return module, metered, Loader(metered, epochs)
