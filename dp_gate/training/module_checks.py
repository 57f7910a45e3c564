"""Is each row's gradient its own, and do the weights change only in the noisy step?"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd

from dp_gate.errors import DpGateError, UnsoundError
from dp_gate.training.batches import Batch, Loss
from dp_gate.training.gradients import Gradients, zero_totals
from dp_gate.training.optimizer import own_torch_seed, seed_torch, trainable
from dp_gate.training.recorder import Recorder
from dp_gate.training.weights import Snapshot, named_tensors, to_bytes

log = logging.getLogger("dp_gate.training")

_ROWS = 7
_UNUSED_INDEX = nn.NLLLoss().ignore_index
_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM)
_MIXES_ROWS = (
    "one row changes the gradients of other rows, so it can move the clipped sum by more than "
    "max_grad_norm. Batch statistics, in-batch negatives, a mean weighted by class, a wrong "
    "loss_reduction and [rows, 1] outputs broadcast against [rows] targets all do this. Make "
    "each row's loss depend on that row alone."
)


@dataclass(frozen=True)
class Objective:
    """The user's loss, and how it is reduced over the rows."""

    loss: Loss
    reduction: Literal["none", "mean", "sum"] = "none"
    owner: nn.Module | None = None
    """In a trial on a copy, the user's own module, which the loss may refer to."""

    def total(self, module: nn.Module, batch: Batch) -> Tensor:
        """The sum of the rows' losses."""
        outputs = batch.through(module)
        with nullcontext() if self.owner is None else _mirroring(self.owner, module):
            return self.total_of(outputs, batch.targets, len(batch))

    def total_of(self, outputs: Any, targets: Any, rows: int) -> Tensor:
        if isinstance(outputs, Tensor) and outputs.shape[:1] == (rows,) and outputs.isnan().any():
            # BCELoss raises on NaN. A row that is filled in has no gradient, as it should.
            spoilt = outputs.isnan().reshape(rows, -1).any(1).nonzero()[:, 0]
            outputs = outputs.index_fill(0, spoilt, 0.5)
        losses: object = self.loss(outputs, targets)
        if self.reduction != "none":
            if not isinstance(losses, Tensor) or losses.numel() != 1:
                raise UnsoundError("criterion must give one number for the batch")
            return losses.sum() * (rows if self.reduction == "mean" else 1)
        if not isinstance(losses, Tensor) or losses.numel() != rows:
            raise UnsoundError(
                'loss must give one loss per row. Use reduction="none", sum over any further '
                "axis, and mind that [rows, 1] outputs and [rows] targets broadcast."
            )
        return losses.sum()


@contextmanager
def _mirroring(owner: nn.Module, twin: nn.Module) -> Iterator[None]:
    """Let ``owner`` show its copy's attributes, such as a loss term that forward has left there."""
    pairs = [
        (own, vars(own), vars(other))
        for own, other in zip(owner.modules(), twin.modules(), strict=False)
    ]
    try:
        for own, _, shown in pairs:
            object.__setattr__(own, "__dict__", shown)
        yield
    finally:
        for own, kept, _ in pairs:
            object.__setattr__(own, "__dict__", kept)


class TrialError(UnsoundError):
    """The module or the loss raised on rows that are not private."""


def check_layers(module: nn.Module, objective: Objective) -> None:
    """Refuse, all at once, the layers that are known to break the bound."""
    if not isinstance(module, nn.Module):
        raise UnsoundError("module must be an instance of torch.nn.Module, such as Ranker()")
    problems = [
        f"{name or 'the module'} ({type(layer).__name__}) {problem}"
        for name, layer in module.named_modules()
        if (problem := _problem(layer))
    ]
    if not trainable(module):
        problems.append("the module has no trainable parameter")
    loss = objective.loss
    by_class = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.reduction == "mean"
    if by_class and getattr(loss, "weight", None) is not None:
        problems.append(
            f"{type(loss).__name__}(weight=...) with mean reduction divides each row's gradient "
            'by the weights of all rows; use reduction="none" in fit, or "sum" in make_private'
        )
    if by_class and getattr(loss, "ignore_index", _UNUSED_INDEX) != _UNUSED_INDEX:
        problems.append(
            f"{type(loss).__name__}(ignore_index=...) with mean reduction divides each row's "
            'gradient by how many targets other rows have; use reduction="sum"'
        )
    if problems:
        raise UnsoundError("this cannot be trained privately:\n- " + "\n- ".join(problems))


def _problem(layer: nn.Module) -> str | None:
    own = list(layer.parameters(recurse=False))
    if isinstance(layer, _BatchNorm):
        return "mixes rows and stores their exact means, even frozen or non-affine; use LayerNorm"
    if isinstance(layer, _NormBase) and layer.track_running_stats:
        return "stores exact means of the rows; set track_running_stats=False"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        if layer.max_norm is not None:
            return "has max_norm, which rewrites the looked-up ids without noise; remove it"
        if layer.scale_grad_by_freq:
            return "has scale_grad_by_freq, which counts ids across rows; remove it"
        if getattr(layer, "mode", None) == "max":
            return 'has mode="max", which has no gradient per row in Opacus; use "sum" or "mean"'
    if isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "shares gradients by itself; pass the plain module, and use training.reserve_once"
    if hasattr(layer, "autograd_grad_sample_hooks"):
        return "already has Opacus's hooks; pass the plain module, without a PrivacyEngine"
    if any(isinstance(parameter, nn.parameter.UninitializedParameter) for parameter in own):
        return "is lazy, so the rows would set its shape; give its sizes"
    if type(layer) in _RECURRENT and trainable(layer):
        return f"has no gradient per row; use opacus.layers.DP{type(layer).__name__}"
    validator = ModuleValidator.VALIDATORS.get(type(layer))
    if validator is not None and trainable(layer) and validator(layer):
        return "has no gradient per row; opacus.validators.ModuleValidator.fix replaces it"
    return None


def check_gradients(
    module: nn.Module,
    objective: Objective,
    encoded: Batch,
    *,
    real_values: bool,
    max_grad_norm: float,
    batch_first: bool,
) -> int:
    """Try a copy of ``module`` on rows like ``encoded``. Return the floats that a row takes up."""
    to_bytes(module)
    device = trainable(module)[0].device
    with own_torch_seed(device):
        # A ReLU that round-off tips over can fail one trial, but not two with different weights.
        for seed in (0, 1):
            seed_torch(0, device)
            rows = _trial_rows(encoded, real_values).to(device)
            trial = _Trial(module, objective, batch_first, seed)
            problem = trial.problem(rows, max_grad_norm)
            if problem is None:
                break
        else:
            raise UnsoundError(problem)
    if trial.recorder.slow_layers:
        slow = ", ".join(trial.recorder.slow_layers)
        log.warning("No fast path for %s: falling back to Opacus's per-sample hooks.", slow)
    return trial.floats_per_row


def on_public_rows(what: str, call: Callable[[], int]) -> int:
    try:
        return call()
    except DpGateError:
        raise
    except Exception as error:
        raise TrialError(
            f"{what} raised {error!r} in a trial without private rows. If it needs real-looking "
            "values, pass a few public or made-up rows as example=."
        ) from error


def _random_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _trial_rows(encoded: Batch, real_values: bool) -> Batch:
    """Twice ``_ROWS`` rows that differ from each other and have gradients."""
    rows = encoded.take(np.arange(2 * _ROWS) * max(1, len(encoded) // (2 * _ROWS)) % len(encoded))
    if real_values:
        return rows.map(lambda t: t.where(t.isfinite(), 1) if t.is_floating_point() else t)

    # What features makes of unknown text may be NaN or -1, but 0 and 1 suit any id or label.
    def bits(tensor: Tensor) -> Tensor:
        order = torch.rand(tensor.shape).argsort(0)
        return (order % 2).to(tensor.dtype)

    def values(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return bits(tensor)
        drawn = 0.1 + 0.6 * torch.rand_like(tensor)
        drawn[-2], drawn[-1] = 0.01, 0.99  # Outliers, which only the larger batches hold.
        return drawn

    def labels(tensor: Tensor) -> Tensor:
        # Torch's mean losses divide by the number of targets that are not this one.
        return bits(tensor).where(tensor.long() != _UNUSED_INDEX, tensor)

    return Batch(rows.map(values).inputs, rows.map(labels).targets)


class _Trial:
    def __init__(self, module: nn.Module, objective: Objective, batch_first: bool, seed: int):
        self._module = copy.deepcopy(module).train()
        self._parameters = trainable(self._module)
        self._objective = objective
        self._seed = seed
        with torch.no_grad():
            for parameter in self._parameters:
                if not parameter.any():  # It would hide the gradients of all layers before it.
                    parameter.normal_(std=0.02)
                elif seed:
                    parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
        coarse = self._parameters[0].is_cuda or self._parameters[0].element_size() < 4
        self._slack = 2e-2 if coarse else 1e-3
        self.recorder = Recorder(self._module, batch_first=batch_first)
        self.floats_per_row = 0

    def problem(self, rows: Batch, bound: float) -> str | None:
        weights = Snapshot(self._module)
        few = np.arange(_ROWS)
        some, others = rows.take(few), rows.take(np.concatenate([few[:3], _ROWS + few[3:]]))
        gradients, norms = self._gradients(some).finite()
        self.floats_per_row = sum(part.floats_per_row() for part in gradients.parts.values())
        if changed := weights.changed(self._module):
            raise UnsoundError(
                f"{', '.join(changed)} changed in a forward pass, outside the noisy step, so the "
                "model would hold private rows without noise"
            )
        if not norms.any():
            return (
                "every trial row has a zero or NaN gradient, so nothing could be checked. Pass a "
                "few public or made-up rows as example=."
            )
        # With the seed and the shapes the same, dropout draws the same masks for both batches.
        if not self._agree(gradients, self._gradients(others), 3):
            return _MIXES_ROWS
        if missed := self._missed(some, gradients):
            return (
                f"part of the gradient of {', '.join(missed)} cannot be found per row. Use each "
                "parameter only by calling the layer that owns it, and leave weight decay to "
                "the optimizer."
            )
        if not self._switch_randomness_off(some):
            return (
                "the module or the loss is random even in eval mode, so it cannot be checked. "
                "Make what is random depend on self.training."
            )
        before, after = self._gradients(some), self._gradients(rows.take(np.arange(_ROWS + 1)))
        moved = (self._clipped(after, bound) - self._clipped(before, bound)).norm()
        if moved > bound * (1 + self._slack) or not self._agree(before, after, _ROWS):
            return _MIXES_ROWS
        for other in (rows, rows.take(few[:2])):
            if not self._agree(before, self._gradients(other), min(len(other), _ROWS)):
                return _MIXES_ROWS
        return None

    def _total(self, batch: Batch) -> Tensor:
        seed_torch(self._seed, self._parameters[0].device)
        return self._objective.total(self._module, batch.map(torch.clone))

    def _gradients(self, batch: Batch) -> Gradients:
        gradients = self.recorder.record(len(batch), lambda: self._total(batch))
        if not gradients.parts:
            raise UnsoundError("the loss does not depend on any layer with trainable parameters")
        return gradients

    def _clipped(self, gradients: Gradients, bound: float) -> Tensor:
        flat, totals = zero_totals(self._parameters)
        gradients.add_clipped(totals, bound, None)
        return flat

    def _agree(self, first: Gradients, second: Gradients, rows: int) -> bool:
        """Whether the leading ``rows`` have the same gradients in both, before any clipping."""
        (first, norms), (second, other_norms) = first.finite(), second.finite()
        # Uneven weights, so that changes to two rows cannot cancel.
        weights = torch.linspace(1, 2, rows).to(norms) / norms.max().clamp(min=1e-30)
        flat, totals = zero_totals(self._parameters)
        first.add_weighted(totals, nn.functional.pad(weights, (0, len(norms) - rows)))
        second.add_weighted(totals, nn.functional.pad(-weights, (0, len(other_norms) - rows)))
        return bool(flat.norm() <= self._slack)

    def _missed(self, batch: Batch, gradients: Gradients) -> list[str]:
        """The parameters whose gradients per row do not add up to what autograd finds."""
        norms = gradients.norms()
        _, totals = zero_totals(self._parameters)
        gradients.add_weighted(totals, torch.ones_like(norms))
        self.recorder.rows = len(batch)
        with torch.enable_grad():
            truths = torch.autograd.grad(self._total(batch), self._parameters, allow_unused=True)
        self.recorder.forget()
        if not all(truth is None or truth.to_dense().isfinite().all() for truth in truths):
            return []  # Rows with NaN are left out on purpose, so the sums cannot be compared.
        names = {tensor: name for name, tensor in named_tensors(self._module)}
        return [
            names[parameter]
            for parameter, truth in zip(self._parameters, truths, strict=True)
            if truth is not None
            and (totals[parameter] - truth.to_dense()).norm() > self._slack * norms.sum()
        ]

    @torch.no_grad()
    def _switch_randomness_off(self, batch: Batch) -> bool:
        """Switch off as little as it takes for batches of different sizes to be comparable."""

        def steady() -> bool:
            device = self._parameters[0].device
            seed_torch(self._seed, device)
            untouched = _random_state(device)
            self._total(batch)
            return torch.equal(untouched, _random_state(device))

        for layer in self._module.modules():
            if isinstance(layer, _DropoutNd):
                layer.eval()
        if steady():
            return True
        self._module.eval()
        return steady()
