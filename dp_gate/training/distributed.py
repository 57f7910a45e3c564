"""One release across the processes of ``torchrun``: one charge, and noise added once."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from dp_gate.errors import DpGateError
from dp_gate.gate.grant import Grant
from dp_gate.training.optimizer import MeteredOptimizer
from dp_gate.training.start import Started
from dp_gate.training.weights import mark, named_tensors

T = TypeVar("T")

_leading: weakref.WeakSet[Grant] = weakref.WeakSet()


class Follower:
    """Stands in for the grant in every process but the first, which alone holds it."""

    def __init__(self, release: int) -> None:
        self.release = release

    def check_lease(self) -> None:
        """The first process checks the lease, and no step happens without it."""

    def publish(self, model: object) -> None:
        """The first process publishes."""


@contextmanager
def reserve_once(reserve: Callable[[], Grant]) -> Iterator[Grant | Follower]:
    """Call ``reserve`` in the first process only, and let ``fit`` train in all of them::

        with training.reserve_once(lambda: gate.reserve("ranker", day=day, rows=load())) as grant:
            grant.publish(training.fit(grant, Ranker(), features=encode, loss=per_row_loss))

    A refusal is raised in every process. Outside ``torchrun`` this is just ``reserve()``.
    """
    with ExitStack() as stack:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            stack.callback(dist.destroy_process_group)
        if not dist.is_initialized():
            yield stack.enter_context(reserve())
        elif dist.get_rank() == 0:
            grant = _lead(lambda: stack.enter_context(reserve()), lambda made, _: made.release)
            _leading.add(grant)
            yield grant
        else:
            yield Follower(_follow())


def is_shared(grant: Grant | Follower) -> bool:
    return isinstance(grant, Follower) or (isinstance(grant, Grant) and grant in _leading)


def lead(start: Callable[[], Started], module: nn.Module) -> Started:
    """Start the release, and send every process the first weights and its share of the units."""

    def message(started: Started, rank: int) -> Any:
        return _share(started, rank), {n: t.detach().cpu() for n, t in named_tensors(module)}

    return _share(_lead(start, message), 0)


def follow(grant: Follower, module: nn.Module, device: torch.device | str | None) -> Started:
    message: tuple[Started, dict[str, torch.Tensor]] = _follow()
    started, weights = message
    if device is not None:
        module.to(device)
    with torch.no_grad():
        for name, tensor in named_tensors(module):
            tensor.copy_(weights[name])
    mark(module, grant.release, frozen_too=False)
    return started


class SharedOptimizer(MeteredOptimizer):
    """Every process takes part in every step, also with an empty sample."""

    def add_noise(self) -> None:
        dist.reduce(self._sum, dst=0)
        if dist.get_rank() == 0:
            super().add_noise()
        dist.broadcast(self._sum, src=0)


def _share(started: Started, rank: int) -> Started:
    """Poisson samples of disjoint shares, drawn independently, make one Poisson sample."""
    if started.table is None:
        return started
    world = dist.get_world_size()
    units = np.arange(len(started.table)) if started.units is None else started.units
    rows = np.flatnonzero(units % world == rank)
    own_units = None if started.units is None else units[rows] // world
    return replace(started, table=started.table.take(rows), units=own_units)


def _lead(act: Callable[[], T], message: Callable[[T, int], object]) -> T:
    others = range(1, dist.get_world_size())
    try:
        result = act()
    except Exception as error:
        told = DpGateError(f"the first process raised {type(error).__name__}; see its log")
        for rank in others:
            dist.send_object_list([error if isinstance(error, DpGateError) else told], dst=rank)
        raise
    for rank in others:
        dist.send_object_list([message(result, rank)], dst=rank)
    return result


def _follow() -> Any:
    received: list[Any] = [None]
    dist.recv_object_list(received, src=0)
    if isinstance(received[0], DpGateError):
        raise received[0]
    return received[0]
