from datetime import date
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from dp_gate.accounting.mechanisms import DpSgd
from dp_gate.gate.grant import Grant


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """Torch's threads spin while they wait, which is very slow beside other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


class Notebook:
    """A keeper for tests of the mechanism alone. test_ledger.py uses the real one."""

    def __init__(self):
        self.voided = False
        self.weights = None

    def start(self, origin, private):
        self.origin = origin

    def check_lease(self):
        pass

    def void(self, reason):
        self.voided = True

    def publish(self, weights, results):
        self.weights = weights


@pytest.fixture
def rows():
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2, 400))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "month": random.integers(1, 13, 400),
            "city": random.choice(["Oslo", "Lima", "Pune"], 400),
            "at": pd.date_range("2026-01-01", periods=400, freq="h", tz="UTC"),
            "y": (x + z > 0).astype(np.int64),
        }
    )


@pytest.fixture
def grant_for():
    def make(rows, *, q=0.25, sigma=1.0, steps=3, bound=1.0, expected=400, units=None):
        keeper = Notebook()
        grant = Grant(
            keeper=keeper,
            decision=SimpleNamespace(release=1, model="ranker", day=date(2026, 2, 1), segment=None),
            head="",
            mechanisms={"training": DpSgd(sample_rate=q, noise_multiplier=sigma, steps=steps)},
            max_grad_norm=bound,
            expected_units=expected,
            max_rows_per_unit=1 if units is None else 50,
            rows=rows,
            units=units,
        )
        grant.notebook = keeper
        return grant

    return make


@pytest.fixture
def plain():
    """A healthy feature function and loss for ``rows``."""
    return {
        "features": lambda rows: (rows[["x", "z"]].to_numpy(), rows["y"].to_numpy()),
        "loss": nn.CrossEntropyLoss(reduction="none"),
    }


@pytest.fixture
def spy():
    """An optimizer that keeps the gradients that it is given and leaves the weights alone."""
    seen = SimpleNamespace(gradients=[])

    def make(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0)
        seen.gradients = kept = []
        optimizer.register_step_pre_hook(
            lambda *_: kept.append(torch.cat([p.grad.flatten() for p in parameters]).cpu())
        )
        return optimizer

    seen.optimizer = make
    return seen
