"""Opacus's per-sample hooks, with a fast path that needs one backward pass."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from opacus.grad_sample import GradSampleHooks
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
from opacus.layers.dp_rnn import DPGRU, DPLSTM, DPRNN, RNNLinear
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dp_gate.errors import UnsoundError
from dp_gate.training.gradients import Dense, Gradient, Gradients, Lookup, Outer, joined

Found = Iterator[tuple[Any, Gradient]]
Sampler = Callable[[Any, list[Any], Tensor], Found]


def _linear(layer: nn.Linear, inputs: list[Any], backprops: Tensor) -> Found:
    backprops = backprops.reshape(len(backprops), -1, layer.out_features)
    seen = inputs[0].reshape(len(backprops), -1, layer.in_features).to(backprops.dtype)
    yield layer.weight, Outer(backprops, seen)
    yield layer.bias, Dense(backprops)


def _embedding(layer: nn.Embedding, inputs: list[Any], backprops: Tensor) -> Found:
    ids = inputs[0].reshape(len(backprops), -1).long()
    backprops = backprops.reshape(*ids.shape, layer.embedding_dim)
    if layer.padding_idx is not None:
        backprops = backprops.masked_fill((ids == layer.padding_idx)[..., None], 0)
    yield layer.weight, Lookup(backprops, ids, layer.num_embeddings)


def _embedding_bag(layer: nn.EmbeddingBag, inputs: list[Any], backprops: Tensor) -> Found:
    """Opacus's own sampler counts an id once however often a bag repeats it."""
    ids, offsets, weights = inputs
    shares = backprops.new_ones(ids.shape) if weights is None else weights.to(backprops.dtype)
    if layer.padding_idx is not None:
        shares = shares * (ids != layer.padding_idx)
    if ids.dim() == 1:
        ends = torch.cat([offsets, offsets.new_tensor([len(ids)])])[: len(backprops) + 1]
        lengths = ends.diff().tolist()
        pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
        ids, shares = pad(ids.split(lengths)), pad(shares.split(lengths))
    if layer.mode == "mean":
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1)
    terms = shares[..., None] * backprops[:, None]
    yield layer.weight, Lookup(terms, ids.long(), layer.num_embeddings)


def _layer_norm(layer: nn.LayerNorm, inputs: list[Any], backprops: Tensor) -> Found:
    shape = layer.normalized_shape
    normalized = nn.functional.layer_norm(inputs[0].to(backprops.dtype), shape, eps=layer.eps)
    backprops = backprops.reshape(len(backprops), -1, *shape)
    yield layer.weight, Dense(normalized.reshape(backprops.shape) * backprops)
    yield layer.bias, Dense(backprops)


_FAST: dict[type, Sampler] = {
    nn.Linear: _linear,
    RNNLinear: _linear,
    nn.Embedding: _embedding,
    nn.EmbeddingBag: _embedding_bag,
    nn.LayerNorm: _layer_norm,
}


class Hook:
    """A module's hook that a copy or a pickle of the module does not take along."""

    def __init__(self, call: Callable[..., Any] | None = None) -> None:
        self._call = call

    def __call__(self, *arguments: Any) -> Any:
        return None if self._call is None else self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Recorder(GradSampleHooks):  # type: ignore[misc]
    """Collects each row's gradient. None is ever stored on the module or its parameters."""

    def __init__(self, module: nn.Module, *, batch_first: bool) -> None:
        self.rows: int | None = None
        """The rows of the batch that is going through the module. None for any other input."""
        self.slow_layers: list[str] = []
        self._names = {layer: name or "the module" for name, layer in module.named_modules()}
        self._functorch: dict[nn.Module, nn.Module] = {}
        self._outputs: list[GradientEdge] | None = None
        self._seen: list[tuple[nn.Module, list[Any], Tensor]] = []
        super().__init__(module, batch_first=batch_first, loss_reduction="sum", strict=False)

    def add_hooks(self, **_: Any) -> None:
        self.autograd_grad_sample_hooks = []
        for layer in dict.fromkeys(self.iterate_submodules(self._module)):
            if type(layer) in (DPRNN, DPLSTM, DPGRU):
                continue  # Their parameters belong to the RNNLinear layers inside.
            if type(layer) not in _FAST:
                self.slow_layers.append(self._describe(layer))
                if type(layer) not in self.GRAD_SAMPLERS:
                    self._functorch[layer] = self._prepared(layer)
            # First among the hooks, so that it sees the layer's own output.
            handle = layer.register_forward_hook(
                Hook(self._on_forward), with_kwargs=True, prepend=True
            )
            self.autograd_grad_sample_hooks.append(handle)

    def record(self, rows: int, total_loss: Callable[[], Tensor]) -> Gradients:
        """Run forward and backward. The ordinary gradients of the weights are never computed."""
        self.rows, self._outputs = rows, []
        try:
            with torch.enable_grad():
                total = total_loss()
            if self._outputs and total.requires_grad:
                torch.autograd.grad(total, self._outputs, allow_unused=True)
        finally:
            self.rows = self._outputs = None
        return self.collect()

    def collect(self, scale: float = 1) -> Gradients:
        """Hand over, times ``scale``, what backward passes have left since the last call."""
        uses = defaultdict(list)
        seen, self._seen = self._seen, []
        for layer, inputs, backprops in seen:
            sampler: Sampler = _FAST.get(type(layer)) or self._by_opacus
            for parameter, gradient in sampler(
                layer, inputs, backprops if scale == 1 else backprops * scale
            ):
                if parameter is not None and parameter.requires_grad:
                    uses[parameter].append(gradient)
        return Gradients({parameter: joined(found) for parameter, found in uses.items()})

    def forget(self) -> None:
        self._seen = []

    def _prepared(self, layer: nn.Module) -> nn.Module:
        """A twin with the same parameters, as what Opacus attaches to it cannot be pickled."""
        twin = copy.copy(layer)
        prepare_layer(twin)
        return twin

    def _by_opacus(self, layer: nn.Module, inputs: list[Any], backprops: Tensor) -> Found:
        with torch.no_grad():
            if layer in self._functorch:
                samples = ft_compute_per_sample_gradient(self._functorch[layer], inputs, backprops)
            else:
                samples = self.GRAD_SAMPLERS[type(layer)](layer, inputs, backprops)
        for parameter, sample in samples.items():
            sample = sample.to(backprops.dtype).reshape(len(backprops), 1, *parameter.shape or [1])
            yield parameter, Dense(sample)

    def _on_forward(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> Tensor | None:
        if not isinstance(output, Tensor) or (
            layer in self._functorch and len(args) + len(kwargs) != 1
        ):
            raise UnsoundError(
                f"{self._describe(layer)} has parameters of its own and does not turn one tensor "
                "into another, so Opacus cannot find its gradient per row. Move them into a "
                "small layer that does."
            )
        if not output.requires_grad:
            return None
        if output._base is not None:
            output = output.clone()  # An in-place activation on a view would drop the hook.
        if isinstance(layer, nn.EmbeddingBag):
            names = ("input", "offsets", "per_sample_weights")[len(args) :]
            kwargs = {name: kwargs.get(name) for name in names}
        inputs = [x.detach() if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
        output.register_hook(partial(self._on_backward, layer, inputs, self.rows))  # type: ignore[no-untyped-call]
        if self._outputs is not None:
            self._outputs.append(get_gradient_edge(output))
        return output

    def _on_backward(
        self, layer: nn.Module, inputs: list[Any], rows: int | None, backprops: Tensor
    ) -> None:
        if rows is None:
            raise UnsoundError(
                "the sampling changed: these gradients are not from the batch that the loader "
                "just gave. Pass the module that batch as it is, and prepare it in features."
            )
        if not (self.batch_first or isinstance(layer, RNNLinear | nn.EmbeddingBag)):
            inputs = [x.transpose(0, 1) if isinstance(x, Tensor) else x for x in inputs]
            backprops = backprops.transpose(0, 1)
        if backprops.shape[:1] != (rows,):
            raise UnsoundError(
                f"{self._describe(layer)} does not see one entry per row along the batch axis. "
                "A list flattened into the batch would be clipped once per item: keep it as "
                "[rows, items, ...]. Expand an input that all rows share to one entry per row."
            )
        wide = torch.promote_types(backprops.dtype, torch.float32)
        self._seen.append((layer, inputs, backprops.detach().to(wide)))

    def _describe(self, layer: nn.Module) -> str:
        return f"{self._names[layer]} ({type(layer).__name__})"
