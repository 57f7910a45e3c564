"""A loss may read a term that the forward pass has left on the module."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dp_gate import training
from dp_gate.errors import UnsoundError


class WithTerm(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.layer, self.term, self.extra = nn.Linear(2, 2), term, 0.0

    def forward(self, x):
        outputs = self.layer(x)
        self.extra = self.term(outputs)
        return outputs

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="none") + self.extra


def test_term_over_the_whole_batch_is_refused_for_free(grant_for, rows, plain):
    module, grant = WithTerm(lambda outputs: outputs.mean(0).square().sum()), grant_for(rows)
    with pytest.raises(UnsoundError, match="changes the gradients of other rows"):
        training.fit(grant, module, features=plain["features"], loss=module.loss)
    assert grant.notebook.voided
    assert module.extra == 0.0


def test_term_of_each_row_is_trained_on(grant_for, rows, plain):
    sizes = []
    for weight in (0, 100):
        module = WithTerm(lambda outputs, weight=weight: weight * outputs.square().sum(1))
        grant = grant_for(rows, sigma=0.1, steps=100)
        training.fit(grant, module, features=plain["features"], loss=module.loss)
        grant.publish(module)
        sizes.append(torch.linalg.norm(module.layer.weight))
    assert sizes[1] < sizes[0] / 4


def test_loss_may_call_a_layer_of_the_module(grant_for, rows, plain):
    module = WithTerm(torch.zeros_like)
    module.head = nn.Linear(2, 2)

    def loss(outputs, targets):
        return plain["loss"](module.head(outputs), targets)

    grant = grant_for(rows, sigma=0.1, steps=100)
    training.fit(grant, module, features=plain["features"], loss=loss)
    inputs, targets = map(torch.tensor, plain["features"](rows))
    assert (module.head(module(inputs.float())).argmax(1) == targets).float().mean() > 0.9
