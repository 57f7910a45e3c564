"""A row with an id that an embedding table lacks contributes nothing, as one with NaN does.

Otherwise one new category, in one record, would stop a retrain after its charge.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from dp_gate.training.recorder import Hook, Recorder

log = logging.getLogger("dp_gate.training")


class UnknownIds:
    """Such a lookup gives NaN while a private batch goes through. Any other call still raises."""

    def __init__(self, module: nn.Module, recorder: Recorder) -> None:
        self._recorder = recorder
        self._unknown: Tensor | None = None
        self._unreported = {
            layer: f"{name or 'the module'} ({type(layer).__name__})"
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        }
        self._handles = [
            handle
            for layer in self._unreported
            for handle in (
                layer.register_forward_pre_hook(Hook(self._before)),
                layer.register_forward_hook(Hook(self._after)),
            )
        ]

    def cleanup(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(
        self, layer: nn.Embedding | nn.EmbeddingBag, args: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        self._unknown = None
        bags = isinstance(layer, nn.EmbeddingBag)
        if self._recorder.rows is None or not args or (bags and args[0].dim() != 2):
            return None
        ids = args[0]
        unknown = (ids < 0) | (ids >= layer.num_embeddings)
        if not unknown.any():
            return None
        if name := self._unreported.pop(layer, None):
            log.warning(
                "Rows with an id that %s lacks contribute nothing. It takes ids from 0 to %d; "
                "give unknown and missing values one of those.",
                name,
                layer.num_embeddings - 1,
            )
        self._unknown = unknown.any(1) if bags else unknown
        return ids.masked_fill(unknown, 0), *args[1:]

    def _after(self, _: nn.Module, args: object, output: Tensor) -> Tensor | None:
        if self._unknown is None:
            return None
        return output.masked_fill(self._unknown[..., None], torch.nan)
