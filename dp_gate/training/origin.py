"""A retrain's first weights: freshly drawn, an earlier release, or declared public."""

import copy

import torch
from opacus.layers import DPGRU, DPLSTM, DPRNN, DPMultiheadAttention
from torch import Tensor, nn

from dp_gate.artifacts import StoredModel
from dp_gate.errors import InputError, UnsoundError
from dp_gate.gate.grant import Grant, Origin
from dp_gate.training.weights import RELEASE_MARK, load, named_tensors


def first_weights(
    grant: Grant, module: nn.Module, warm_start: bool | StoredModel, public_weights: str | None
) -> tuple[nn.Module, Origin]:
    """A copy of ``module`` with the weights that training starts from, and where they are from."""
    if public_weights is not None and not (
        isinstance(public_weights, str) and public_weights.strip()
    ):
        raise InputError("public_weights must be text that says where the weights are from")
    parent = _parent(grant, warm_start)
    first = copy.deepcopy(module)
    if parent is not None:
        load(first, parent)
        if public_weights is None:
            stored = first.state_dict()
            _refuse([n for n, t in named_tensors(first) if n not in stored and not _is_blank(t)])
        return first, Origin(parent=parent.receipt.release, public=public_weights)
    for layer in module.modules():
        if hasattr(layer, RELEASE_MARK):
            raise UnsoundError(
                f"the module holds weights of release {getattr(layer, RELEASE_MARK)}, which are "
                "neither fresh nor public. Pass a new module, with warm_start=True or "
                "warm_start=load_model(path) to continue from a release."
            )
    if public_weights is None:
        _refuse(_draw_afresh(first, module))
    return first, Origin(public=public_weights)


def _parent(grant: Grant, warm_start: object) -> StoredModel | None:
    if isinstance(warm_start, bool):
        return grant.previous() if warm_start else None
    if not isinstance(warm_start, StoredModel):
        raise InputError("warm_start must be True, False or a model from load_model(path)")
    grant.check_parent(warm_start)
    return warm_start


@torch.no_grad()
def _draw_afresh(first: nn.Module, given: nn.Module) -> list[str]:
    """Initialise ``first`` again, and name the tensors that this cannot or should not replace.

    Nobody can tell trained weights from fresh ones by looking, so none is kept. Weights that were
    plainly put there on purpose are refused, where replacing them would be a surprise.
    """
    for _, tensor in named_tensors(first):
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    versions = {name: tensor._version for name, tensor in named_tensors(first)}
    _reset(first, set())
    drawn, unknown = dict(named_tensors(first)), []
    # ModuleValidator.fix copies into these whatever the layers that they replace had drawn.
    stand_ins = (DPRNN, DPGRU, DPLSTM, DPMultiheadAttention)
    copied = {p for m in given.modules() if isinstance(m, stand_ins) for p in m.parameters()}
    for name, old in named_tensors(given):
        new = drawn[name]
        writes = new._version - versions[name]
        redrawn = not new.isnan().any() if new.is_floating_point() else writes > 0
        frozen = isinstance(old, nn.Parameter) and not old.requires_grad
        edited = old not in copied and (old._version > max(writes, 1) or not _alike(old, new))
        if redrawn and not (frozen or edited or old.grad is not None):
            continue
        if _is_blank(old):
            new.copy_(old)
        else:
            unknown.append(name)
    return unknown


def _reset(layer: nn.Module, done: set[nn.Module]) -> None:
    """Children first, as in construction, so that a parent's own scheme has the last word."""
    done.add(layer)
    for child in layer.children():
        if child not in done:
            _reset(child, done)
    reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
    if reset is not None:
        reset()


def _alike(old: Tensor, new: Tensor) -> bool:
    """Whether both could be draws of one scheme. Long draws never differ twofold in size."""
    if old.numel() < 128:
        return True
    old_size, new_size = float(old.double().norm()), float(new.double().norm())
    return new_size / 2 <= old_size <= new_size * 2


def _is_blank(tensor: Tensor) -> bool:
    return bool((tensor == 0).all() or (tensor == 1).all())


def _refuse(names: list[str]) -> None:
    if names:
        raise UnsoundError(
            f"the values of {', '.join(names)} are neither a fresh initialisation nor declared, "
            "and could carry private rows into the model. Set your own initialisation in a "
            "reset_parameters() method of the module, continue from a release with warm_start=, "
            'or, if no private row has touched them, pass public_weights="where they are from".'
        )
