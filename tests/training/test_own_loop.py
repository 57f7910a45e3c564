import copy
import io
from collections import namedtuple
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from opacus import PrivacyEngine
from opacus.schedulers import ExponentialNoise, StepGradClip
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from dp_gate import training
from dp_gate.errors import GrantError, UnsoundError
from dp_gate.noise import Noise


class Loop:
    def __init__(self, grant, features, module=None, criterion=None, **options):
        self.grant, self.criterion = grant, criterion or nn.CrossEntropyLoss()
        module = module or nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
        self.original = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.5)
        self.module, self.optimizer, self.loader = training.make_private(
            grant,
            module,
            self.original,
            features=features,
            criterion=self.criterion,
            noise=Noise.seeded_for_tests(0),
            **options,
        )

    def backward(self, batch=None):
        inputs, targets = batch or next(iter(self.loader))
        self.optimizer.zero_grad()
        self.criterion(self.module(inputs), targets).backward()

    def run(self):
        steps = 0
        for batch in self.loader:
            self.backward(batch)
            self.optimizer.step()
            steps += 1
        return steps


@pytest.fixture
def loop(grant_for, rows, plain):
    return Loop(grant_for(rows), plain["features"])


@pytest.mark.parametrize(("reduction", "batches"), [("mean", 1), ("sum", 1), ("mean", 7)])
@pytest.mark.parametrize(
    "mechanism",
    [{}, {"q": 0.002, "steps": 12}, {"units": np.arange(400) // 5}],
    ids=["records", "empty batches", "units"],
)
def test_an_own_loop_gives_the_weights_that_fit_gives(
    grant_for, rows, plain, reduction, batches, mechanism
):
    module = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
    fitted = training.fit(
        grant_for(rows, **mechanism),
        copy.deepcopy(module),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5, momentum=0.5),
        public_weights="random",
        noise=Noise.seeded_for_tests(0),
        **plain,
    )
    criterion = nn.CrossEntropyLoss(reduction=reduction)
    grant = grant_for(rows, **mechanism)
    options = {"public_weights": "random", "batches_per_step": batches}
    Loop(grant, plain["features"], module, criterion, **options).run()
    torch.testing.assert_close(module.state_dict(), fitted.state_dict(), atol=1e-3, rtol=0)


def test_epochs_share_out_the_steps_and_the_next_step_raises(grant_for, rows, plain):
    loop = Loop(grant_for(rows, steps=11), plain["features"], epochs=3)
    scheduler = torch.optim.lr_scheduler.StepLR(loop.optimizer, 1, 0.1)
    assert [loop.run() for _ in range(3)] == [3, 4, 4]
    scheduler.step()
    assert loop.original.param_groups[0]["lr"] == pytest.approx(0.05)
    for more in (loop.run, loop.optimizer.step):
        with pytest.raises(GrantError, match="all 11 granted steps are taken"):
            more()
    loop.grant.publish(loop.module)
    assert loop.grant.notebook.weights


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def test_batches_arrive_where_the_module_is(grant_for, rows, plain, device):
    loop = Loop(grant_for(rows), plain["features"], nn.Linear(2, 2).to(device))
    assert loop.run() == 3
    loop.grant.publish(loop.module.cpu())
    assert loop.grant.notebook.weights


def test_no_rows_is_noise_only(grant_for, rows, plain):
    assert Loop(grant_for(rows[:0]), plain["features"]).run() == 3


def test_stopping_early_can_be_published(loop):
    loop.backward()
    loop.optimizer.step()
    loop.backward()
    loop.grant.publish(loop.module)
    assert loop.grant.notebook.weights
    assert all(p.grad is None for p in loop.module.parameters())


def test_a_step_hook_does_not_replace_the_meter(loop):
    seen = []
    loop.optimizer.attach_step_hook(lambda optimizer: seen.append(optimizer.steps_left))
    loop.run()
    assert seen == [2, 1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loop: setattr(loop.optimizer, "noise_multiplier", 0.1), "noise_multiplier cannot"),
        (lambda loop: setattr(loop.optimizer, "max_grad_norm", 9), "max_grad_norm cannot"),
        (lambda loop: setattr(loop.optimizer, "expected_batch_size", 7), "expected_batch_size"),
        (lambda loop: setattr(loop.optimizer, "generator", torch.Generator()), "generator cannot"),
        (lambda loop: setattr(loop.loader, "sample_rate", 1), "charged for its sampling"),
        (lambda loop: ExponentialNoise(loop.optimizer, gamma=0.5).step(), "noise schedulers"),
        (lambda loop: StepGradClip(loop.optimizer, step_size=1, gamma=2).step(), "adaptive clip"),
        (lambda loop: loop.optimizer.signal_skip_step(), "one draw of noise"),
        (lambda loop: loop.optimizer.load_state_dict(loop.optimizer.state_dict()), "checkpoint"),
        (lambda loop: loop.original.step(), "original optimizer would train with no privacy"),
        (lambda loop: next(iter(loop.loader)), "no step was taken"),
        (lambda loop: [loop.optimizer.step() for _ in "12"], "needs a new batch"),
        (lambda loop: (loop.optimizer.zero_grad(), loop.optimizer.step()), "no gradient"),
    ],
)
def test_a_change_of_noise_clipping_or_sampling_raises(loop, change, message):
    loop.backward()
    with pytest.raises(UnsoundError, match=message):
        change(loop)


@pytest.mark.parametrize("swap", [lambda x: x - x.mean(0), lambda x: x[:5], torch.randn_like])
def test_only_the_loaders_own_batch_is_trained_on(loop, swap):
    inputs, _ = next(iter(loop.loader))
    with pytest.raises(UnsoundError, match="not from the batch that the loader just gave"):
        loop.module(swap(inputs)).sum().backward()


def test_a_layer_called_beside_the_checked_module_raises(loop):
    inputs, _ = next(iter(loop.loader))
    total = loop.module(inputs).sum() + loop.module[0](inputs.flip(0)).sum()
    with pytest.raises(UnsoundError, match="not from the batch that the loader just gave"):
        total.backward()


def test_scoring_public_rows_in_the_middle_of_a_step_is_harmless(loop):
    loop.backward()
    loop.module(torch.ones(3, 2))
    loop.optimizer.step()
    assert loop.run() == 2


SUM = nn.CrossEntropyLoss(reduction="sum")


@pytest.mark.parametrize(
    ("checked", "used"),
    [
        (None, lambda out, y: F.cross_entropy(out, y, weight=torch.tensor([1.0, 50.0]))),
        (F.cross_entropy, lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 1.1]))),
        (SUM, lambda out, y: SUM(out, y) / len(y)),
        (SUM, lambda out, y: SUM(out, y) + out.mean(0).square().sum()),
        (SUM, lambda out, y: SUM(out, y.roll(1))),
    ],
    ids=["class weights", "a function", "the batch's size", "a term over the batch", "mixup"],
)
def test_a_loss_other_than_the_checked_criterion_takes_no_step(
    grant_for, rows, plain, checked, used
):
    loop = Loop(grant_for(rows), plain["features"], criterion=checked)
    loop.criterion = used
    with pytest.raises(UnsoundError, match="does not use the criterion"):
        loop.run()
    assert loop.optimizer.steps_left == 3


def test_a_mean_over_targets_that_only_private_rows_ignore_takes_no_step(grant_for, rows):
    loop = Loop(grant_for(rows), lambda r: (r[["x", "z"]], r.y.where(r.z.abs() > 0.5, -100)))
    with pytest.raises(UnsoundError, match="draws on the whole batch"):
        loop.run()


def test_a_mean_over_padded_targets_costs_nothing(grant_for, rows):
    grant = grant_for(rows)
    with pytest.raises(UnsoundError, match="gradients of other rows"):
        Loop(grant, lambda r: (r[["x", "z"]], r.y.where(r.month % 3 > 0, -100)))
    assert grant.notebook.voided


@pytest.mark.parametrize("same", [F.cross_entropy, lambda o, y: F.nll_loss(o.log_softmax(1), y)])
def test_the_loop_may_spell_the_criterion_its_own_way(loop, same):
    loop.criterion = same
    assert loop.run() == 3


Pair = namedtuple("Pair", "logits hidden")


@pytest.mark.parametrize("kind", [Pair, SimpleNamespace, dict])
def test_outputs_may_be_several_and_keep_their_type(grant_for, rows, plain, kind):
    class Two(nn.Sequential):
        def forward(self, x):
            return kind(logits=self[1](hidden := self[0](x)), hidden=hidden)

    def criterion(out, y):
        assert type(out) is kind
        out = SimpleNamespace(**out) if kind is dict else out
        return F.cross_entropy(out.logits, y) + out.hidden.square().mean()

    module = Two(nn.Linear(2, 3), nn.Linear(3, 2))
    assert Loop(grant_for(rows), plain["features"], module, criterion).run() == 3


def test_a_batch_of_one_row_survives_squeeze(grant_for, rows):
    def criterion(out, y):
        return F.binary_cross_entropy_with_logits(out.squeeze(), y)

    features = lambda r: (r[["x", "z"]], r.y.astype(float))  # noqa: E731
    assert Loop(grant_for(rows[:1], q=1), features, nn.Linear(2, 1), criterion).run() == 3


def test_the_number_of_physical_batches_does_not_show_the_samples_size(grant_for, rows, plain):
    for size in (0, 3, 400):
        grant = grant_for(rows[:size], steps=4)
        loop = Loop(grant, plain["features"], epochs=2, batches_per_step=5)
        assert [len(loop.loader), loop.run(), loop.run()] == [10, 10, 10]
        assert loop.optimizer.steps_left == 0


def test_physical_batches_share_out_the_rows_and_one_step(grant_for, rows, plain):
    loop = Loop(grant_for(rows, q=1), plain["features"], batches_per_step=4)
    seen = []
    for batch in islice(loop.loader, 4):
        loop.backward(batch)
        loop.optimizer.step()
        seen.append((len(batch[1]), loop.optimizer.steps_left))
    assert seen == [(100, 3), (100, 3), (100, 3), (100, 2)]


def test_a_batch_memory_manager_is_told_what_replaces_it(loop):
    options = {"data_loader": loop.loader, "optimizer": loop.optimizer}
    with pytest.raises(AttributeError, match="pass batches_per_step="):
        BatchMemoryManager(max_physical_batch_size=8, **options).__enter__()


def test_an_unknown_id_does_not_stop_the_loop_and_still_raises_outside_it(grant_for, rows):
    features = lambda r: (pd.Index(["Oslo", "Lima"]).get_indexer(r.city), r.y)  # noqa: E731
    loop = Loop(grant_for(rows), features, nn.Sequential(nn.Embedding(2, 3), nn.Linear(3, 2)))
    with pytest.raises(IndexError):
        loop.module(torch.tensor([-1]))
    assert loop.run() == 3
    assert all(p.isfinite().all() for p in loop.module.parameters())


def test_a_step_by_a_second_optimizer_is_neither_continued_nor_published(loop):
    loop.backward()
    torch.optim.SGD(loop.module.parameters(), lr=0.1).step()
    for go_on in (loop.optimizer.step, lambda: loop.grant.publish(loop.module)):
        with pytest.raises(UnsoundError, match="changed outside the noisy step"):
            go_on()


def test_a_layer_unfrozen_later_raises(grant_for, rows, plain):
    module = nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Linear(4, 2))
    loop = Loop(grant_for(rows), plain["features"], module, public_weights="random")
    module.requires_grad_(True)
    with pytest.raises(UnsoundError, match="unfrozen"):
        loop.run()


def test_a_module_saved_in_the_middle_holds_no_gradient_of_a_row(grant_for, rows, plain):
    def saved(module):
        torch.save(module, file := io.BytesIO())
        return file.tell()

    module = nn.Sequential(nn.Linear(2, 900), nn.PReLU(), nn.Linear(900, 2))
    size = saved(module)
    loop = Loop(grant_for(rows), plain["features"], module)
    loop.backward()
    loop.optimizer.step()
    assert saved(module) < size + 1500


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (nn.CrossEntropyLoss(weight=torch.tensor([1.0, 50.0])), "mean reduction"),
        (lambda out, y: F.cross_entropy(out, y, weight=torch.tensor([1.0, 50.0])), "by class"),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum"), "wrong loss_reduction"),
        (nn.CrossEntropyLoss(ignore_index=0), "other rows"),
    ],
)
def test_a_criterion_that_mixes_rows_costs_nothing(grant_for, rows, plain, criterion, message):
    grant = grant_for(rows)
    with pytest.raises(UnsoundError, match=message):
        Loop(grant, plain["features"], criterion=criterion)
    assert grant.notebook.voided


@pytest.mark.filterwarnings("ignore:Secure RNG")
def test_what_a_privacy_engine_has_wrapped_is_refused(grant_for, rows, plain):
    module = nn.Linear(2, 2)
    wrapped, adaptive, _ = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters()),
        data_loader=DataLoader(torch.zeros(9, 2), batch_size=3),
        noise_multiplier=1,
        max_grad_norm=1,
    )
    options = {"features": plain["features"], "criterion": nn.CrossEntropyLoss()}
    with pytest.raises(UnsoundError, match="already has Opacus's hooks"):
        training.make_private(grant_for(rows), wrapped, adaptive, **options)
    with pytest.raises(UnsoundError, match="plain torch optimizer"):
        training.make_private(grant_for(rows), nn.Linear(2, 2), adaptive, **options)
