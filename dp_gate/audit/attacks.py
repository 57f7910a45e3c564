"""Each adversary's score for each canary. A higher score says "it was trained on"."""

from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from dp_gate.audit.canaries import Planted
from dp_gate.audit.evidence import Floats, Mask
from dp_gate.audit.rows import Indices
from dp_gate.audit.trial import Trained, by_row
from dp_gate.training.batches import Batch
from dp_gate.training.optimizer import trainable

Scores: TypeAlias = tuple[Floats, Mask]
"""An adversary's scores, and the coins that they try to guess."""

QUERIES = 16
"""How many rows an adversary asks about for each canary, with its feature and without."""
BANDS = 5
ON_OWN_WEIGHT = ("every_step", "weights", "many_releases")
"""The attacks on gradient canaries, which do not affect each other."""

_ROWS_AT_ONCE = 512


def attack(trained: Trained, planted: Planted, *, weights_only: bool) -> dict[str, Scores]:
    """By access."""
    plan = planted.plan
    found = {"weights": (planted.weights.weight.detach()[:, 0].cpu().double(), plan.gradient)}
    if not weights_only:
        found["every_step"] = planted.evidence, plan.gradient
        found |= {access: (pull, plan.feature) for access, pull in _query(trained, planted).items()}
        found["ordinary"] = _fit_to_ordinary(trained, planted), plan.ordinary
    return {access: (scores.numpy(), flock.members) for access, (scores, flock) in found.items()}


def _query(trained: Trained, planted: Planted) -> dict[str, Tensor]:
    """Does a canary's feature pull answers towards its label? The canary's row is asked first."""
    queries = planted.queries
    every = np.arange(len(queries))
    chunks = np.array_split(every, -(-len(every) // _ROWS_AT_ONCE))

    def answers(rows: Indices, strength: float) -> Tensor:
        parts = []
        for chunk in chunks:
            with planted.asking(chunk if strength else None, strength):
                parts.append(trained.outputs(queries.take(rows[chunk])))
        return torch.cat(parts)

    plain = answers(every, 0)
    with planted.asking(None):
        towards = torch.cat([_towards_label(trained, queries.take(chunk)) for chunk in chunks])
    views, scores = _Views(plain), dict[str, Tensor]()
    for shift in range(QUERIES):
        rows = np.roll(every, shift)
        before, after = views.of(plain[rows]), views.of(answers(rows, 1))
        # A small pull seldom changes a band or a label, so the feature is made ever larger.
        larger = views.of(answers(rows, 2 ** (shift + 1)))
        for access in ("risk_band", "label"):
            after[access] = (after[access] + larger[access]) / 2
        for access in before:
            pull = (towards * (after[access] - before[access])).nansum(1)
            scores[access] = scores.get(access, 0) + pull
    return scores


def _towards_label(trained: Trained, batch: Batch) -> Tensor:
    """For each row, the direction in which the outputs would have to move to lower its loss."""
    with torch.enable_grad():
        outputs, first = trained.forward(batch)
        loss = trained.recipe.objective.loss(outputs, batch.to(first.device).targets)
        (gradient,) = torch.autograd.grad(loss.sum(), first, materialize_grads=True)
    return torch.nn.functional.normalize(-by_row(gradient, len(batch)), dim=1, eps=1e-300)


class _Views:
    """What an adversary is shown of the outputs, which are probabilities or logits."""

    def __init__(self, usual: Tensor) -> None:
        self._probabilities = bool(((usual >= 0) & (usual <= 1)).all())
        ranks = len(usual) * torch.arange(1, BANDS) // BANDS
        self._edges = self._risk(usual).sort(0).values[ranks]

    def of(self, outputs: Tensor) -> dict[str, Tensor]:
        if outputs.shape[1] == 1:
            labels = outputs > (0.5 if self._probabilities else 0)
        else:
            labels = outputs == outputs.amax(1, keepdim=True)
        bands = (self._risk(outputs)[:, None] > self._edges).sum(1)
        return {"confidence": outputs, "risk_band": bands.double(), "label": labels.double()}

    def _risk(self, outputs: Tensor) -> Tensor:
        return outputs if self._probabilities or outputs.shape[1] == 1 else outputs.log_softmax(1)


@torch.no_grad()
def _fit_to_ordinary(trained: Trained, planted: Planted) -> Tensor:
    """The classic attack: a member's loss is lower."""
    flock, device = planted.plan.ordinary, trainable(trained.module)[0].device
    scores = []
    for rows in np.split(flock.part.rows, np.cumsum(flock.sizes)[:-1]):
        loss = trained.recipe.objective.total(trained.module, planted.table.take(rows).to(device))
        scores.append(-float(loss) / len(rows))
    return torch.tensor(scores, dtype=torch.float64)
