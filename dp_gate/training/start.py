"""All that comes before the first step: the free checks, the start, and the private table."""

import copy
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.optim import Optimizer

from dp_gate.accounting.mechanisms import DpSgd, describe
from dp_gate.artifacts import StoredModel
from dp_gate.errors import DpGateError, InputError, LedgerError, UnsoundError
from dp_gate.gate.grant import TRAINING, Grant
from dp_gate.noise import Noise
from dp_gate.training.batches import Batch, Features, Indices, Loss, Units, encode
from dp_gate.training.feature_checks import UndecidedError, check_features, recheck_features
from dp_gate.training.guard import on_private_rows
from dp_gate.training.module_checks import (
    Objective,
    TrialError,
    check_gradients,
    check_layers,
    on_public_rows,
)
from dp_gate.training.optimizer import Settings, trainable
from dp_gate.training.origin import first_weights
from dp_gate.training.weights import mark, named_tensors

log = logging.getLogger("dp_gate.training")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The user's code, and how to try it out."""

    features: Features
    objective: Objective
    example: pd.DataFrame | None
    batch_first: bool

    def check(
        self, module: nn.Module, columns: pd.DataFrame, max_grad_norm: float, by_unit: bool
    ) -> tuple[Batch, int]:
        """Some encoded rows that are not private, and the floats that a row's gradient takes."""
        dtype = trainable(module)[0].dtype
        with warnings.catch_warnings(action="ignore"):  # Such as the logarithm of an outlier.
            encoded, made_up_lists = check_features(
                self.features, dtype, columns=columns, example=self.example, by_unit=by_unit
            )
        trial = partial(self.try_on, module, encoded, max_grad_norm, self.example is not None)
        try:
            return encoded, on_public_rows("the module or the loss", trial)
        except TrialError as error:
            if made_up_lists:
                raise UndecidedError(str(error)) from error  # Their length was only a guess.
            raise

    def try_on(self, module: nn.Module, rows: Batch, max_grad_norm: float, real: bool) -> int:
        return check_gradients(
            module,
            self.objective,
            rows,
            real_values=real,
            max_grad_norm=max_grad_norm,
            batch_first=self.batch_first,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Started:
    """A release that has started, with its private rows as tensors."""

    settings: Settings
    table: Batch | None
    """None where there is no row."""
    units: Indices | None
    blank: Batch | None
    """Two rows of zeros."""
    floats_per_row: int


class AuditGrant(Grant, ABC):
    """A throwaway grant on public rows. An audit may add canaries before the first step."""

    @abstractmethod
    def observe(
        self, module: nn.Module, optimizer: Optimizer, recipe: Recipe, started: Started
    ) -> Started: ...


def check(
    module: nn.Module,
    *,
    features: Features,
    loss: Loss,
    columns: pd.DataFrame | None = None,
    example: pd.DataFrame | None = None,
    by_unit: bool = False,
    batch_first: bool = True,
) -> None:
    """Run the checks that ``fit`` makes before it starts, with no grant and no private row.

    Give public rows as ``example``, or a frame with the right ``columns`` and types, whose rows
    are not read. Raises ``UnsoundError`` if a check fails or cannot be decided.
    """
    frame = example if columns is None else columns
    if not isinstance(frame, pd.DataFrame):
        raise InputError("check needs a DataFrame as columns= or example=")
    objective = Objective(loss, owner=module)
    recipe = Recipe(
        features=features, objective=objective, example=example, batch_first=batch_first
    )
    check_layers(module, objective)
    encoded, _ = recipe.check(module, frame.iloc[:0], 1.0, by_unit)
    if any(tensor.isnan().all(0).any() for tensor in encoded.tensors()):
        raise UndecidedError(
            "features gives NaN in some column for every row that was tried, so that column is "
            "unchecked. Pass rows with values that it knows as example=."
        )


def start(
    grant: Grant,
    module: nn.Module,
    recipe: Recipe,
    *,
    rehearse: Callable[[nn.Module], None],
    device: torch.device | str | None,
    warm_start: bool | StoredModel,
    public_weights: str | None,
    noise: Noise,
) -> Started:
    """Check, and void the grant if that fails; else start it and give ``module`` its weights.

    ``rehearse`` is the caller's own check. It gets a copy of the module to do with as it likes.
    """
    if not isinstance(grant, Grant):
        raise InputError(f"training needs a grant from gate.reserve(), not {type(grant).__name__}")
    mechanism = grant.mechanism(TRAINING)
    recipe = replace(recipe, objective=replace(recipe.objective, owner=module))
    blank, floats_per_row = None, 0
    try:
        if not isinstance(mechanism, DpSgd):
            raise UnsoundError(f"the grant is for {describe(mechanism)}, not for DP-SGD")
        if not isinstance(noise, Noise):
            raise InputError("noise must be left out, or be Noise.seeded_for_tests(seed) in a test")
        check_layers(module, recipe.objective)
        first, origin = first_weights(grant, module, warm_start, public_weights)
        first.to(device or trainable(module)[0].device)
        rehearse(copy.deepcopy(first))
        try:
            by_unit = grant.max_rows_per_unit > 1
            blank, floats_per_row = recipe.check(first, grant.columns, grant.max_grad_norm, by_unit)
        except UndecidedError as undecided:
            log.warning(
                "%s The checks run on the private rows instead, where a failure stays charged.",
                undecided,
            )
    except LedgerError:
        raise
    except Exception as error:
        if not grant.started:
            # The message stays out of the ledger: it may quote the example.
            grant.void(f"a check before training failed ({type(error).__name__})")
        if isinstance(error, DpGateError):
            raise
        raise UnsoundError(f"training could not be set up: {error!r}") from error

    run = grant.start(TRAINING, origin=origin, private=noise.private)
    module.to(trainable(first)[0].device).zero_grad()
    with torch.no_grad():
        weights = dict(named_tensors(first))
        for name, tensor in named_tensors(module):
            tensor.copy_(weights[name])
    mark(module, grant.release, frozen_too=origin.parent is not None)

    table, dtype = None, trainable(module)[0].dtype
    if len(run.rows):
        table = on_private_rows("features", partial(encode, recipe.features, run.rows, dtype))
        units = Units(len(table), run.units)
        recheck = partial(recheck_features, recipe.features, run.rows, table, units, dtype)
        on_private_rows("features", recheck)
        if blank is None or blank.layout() != table.layout():
            blank = table
            trial = partial(recipe.try_on, first, table, grant.max_grad_norm, False)
            floats_per_row = on_private_rows("the module or the loss", trial)
    return Started(
        settings=Settings(
            mechanism=mechanism,
            max_grad_norm=grant.max_grad_norm,
            divisor=grant.expected_units * mechanism.sample_rate,
        ),
        table=table,
        units=run.units,
        blank=None if blank is None else blank.take(np.zeros(2, np.int64)).map(torch.zeros_like),
        floats_per_row=floats_per_row,
    )
