"""A module's weights as a file, and the proof that nothing but noisy steps changed them."""

from collections.abc import Iterator
from os import PathLike
from typing import TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from dp_gate.artifacts import StoredModel, load_model
from dp_gate.errors import InputError, UnsoundError

M = TypeVar("M", bound=nn.Module)

RELEASE_MARK = "_dp_gate_release"
"""The attribute that says which release a module's weights are from. Copies keep it."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def load(module: M, model: StoredModel | str | PathLike[str]) -> M:
    """Fill ``module`` from a model file, or the latest in a model's folder, ready for serving.

    The file is checked against its receipt. The ledger is not needed.
    """
    stored = model if isinstance(model, StoredModel) else load_model(model)
    state, own = safetensors.torch.load(stored.data), module.state_dict()
    problems = [f"the file lacks {name}" for name in own if name not in state]
    problems += [f"the module lacks {name}" for name in state if name not in own]
    problems += [
        f"{name} is {list(state[name].shape)} in the file and {list(tensor.shape)} in the module"
        for name, tensor in own.items()
        if name in state and state[name].shape != tensor.shape
    ]
    if problems:
        raise InputError(
            f"{stored.path} does not fit this {type(module).__name__}: {'; '.join(problems)}. "
            "Use the module that it was trained as, or start cold."
        )
    module.load_state_dict(state)
    mark(module, stored.receipt.release, frozen_too=True)
    return module.eval()


def mark(module: nn.Module, release: int, *, frozen_too: bool) -> None:
    """Layers that the release leaves as they were stay free for use in other models."""
    for layer in module.modules():
        if any(frozen_too or p.requires_grad for p in layer.parameters(recurse=False)):
            setattr(layer, RELEASE_MARK, release)


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def to_bytes(module: nn.Module) -> bytes:
    """Safetensors, with a shared weight written under each of its names."""
    state = module.state_dict()
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise UnsoundError(f"{', '.join(others)} is not a tensor; a model file holds only tensors")
    return safetensors.torch.save(
        {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    )


class Snapshot:
    """Every parameter and buffer, bit for bit. Version counters would miss writes to ``.data``."""

    def __init__(self, module: nn.Module) -> None:
        self._tensors = dict(named_tensors(module))
        self._bits = {name: _bits(tensor).clone() for name, tensor in self._tensors.items()}

    def renew(self) -> None:
        """Take the tensors as they are now."""
        now = [_bits(tensor) for tensor in self._tensors.values()]
        torch._foreach_copy_(list(self._bits.values()), now)

    def changed(self, module: nn.Module) -> list[str]:
        """The names of the tensors in which ``module`` differs."""
        old, new = self._bits, {name: _bits(tensor) for name, tensor in named_tensors(module)}
        return [
            name
            for name in old | new
            if name not in old or name not in new or not _equal(old[name], new[name])
        ]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def _equal(old: Tensor, new: Tensor) -> bool:
    if old.is_cpu and new.is_cpu:
        return bool(np.array_equal(old.numpy(), new.numpy()))  # Many times faster than torch's.
    return torch.equal(old, new.to(old.device))
