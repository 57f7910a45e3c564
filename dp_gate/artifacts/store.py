"""The folder, local or at an fsspec URL, that holds published models."""

import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from os import PathLike, fspath
from urllib.parse import quote

import numpy as np
import numpy.typing as npt
import safetensors.numpy
from pydantic import ValidationError

from dp_gate.artifacts.receipt import Receipt
from dp_gate.errors import InputError
from dp_gate.files import Place

RECEIPT_SUFFIX = ".receipt.json"
_PUBLISHED = re.compile(r"(\d{4}-\d\d-\d\d)_r(\d+)\.safetensors\.receipt\.json")


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """A model file whose bytes match its receipt."""

    path: str
    receipt: Receipt
    data: bytes = field(repr=False)

    def weights(self) -> dict[str, npt.NDArray[np.generic]]:
        """The tensors by name, as NumPy arrays."""
        return safetensors.numpy.load(self.data)


def load_model(path: str | PathLike[str]) -> StoredModel:
    """Load a model file for serving, or from a model's folder the one of the latest day."""
    place = Place(fspath(path))
    if place.is_folder():
        published = _published(place)
        if not published:
            raise InputError(f"{place} holds no published model")
        place = max(published, key=lambda found: found[:2])[2]
    try:
        data = place.read()
    except OSError as error:
        raise InputError(f"cannot read the model {place}: {error.strerror or error}") from None
    receipt = read_receipt(place)
    if hashlib.sha256(data).hexdigest() != receipt.sha256:
        raise InputError(f"{place} is not the file that its receipt describes: the digests differ")
    return StoredModel(path=str(place), receipt=receipt, data=data)


def read_receipt(model_file: Place) -> Receipt:
    """The receipt that stands beside ``model_file``."""
    place = model_file.suffixed(RECEIPT_SUFFIX)
    try:
        return Receipt.model_validate_json(place.read())
    except OSError:
        raise InputError(f"{model_file} has no receipt: cannot read {place}") from None
    except ValidationError:
        raise InputError(f"{place} is not a receipt that this dp-gate can read") from None


def write_receipt(model_file: Place, receipt: Receipt) -> None:
    model_file.suffixed(RECEIPT_SUFFIX).write(receipt.model_dump_json(indent=2).encode() + b"\n")


class ModelStore:
    """``<root>/<model>[/<segment>]/<day>_r<release>.safetensors``, each with its receipt."""

    def __init__(self, root: str) -> None:
        self.root = Place(root)

    def folder(self, model: str, segment: str | None = None) -> Place:
        folder = self.root / model
        return folder if segment is None else folder / f"segment={quote(segment, safe='')}"

    def file(self, model: str, segment: str | None, day: date, release: int) -> Place:
        return self.folder(model, segment) / f"{day}_r{release}.safetensors"

    def published(self, model: str, segment: str | None = None) -> list[tuple[date, int, Place]]:
        """Day, release and file of each published model, oldest day first."""
        return sorted(_published(self.folder(model, segment)), key=lambda found: found[:2])

    def newest_receipts(self) -> Iterator[Receipt]:
        """The last receipt written in each folder, as a witness of how far the ledger had come."""
        # The root may be a mounted volume, with folders that a worker cannot read.
        folders = [self.root / n for n in self.root.names() if n != "lost+found" and n[0] != "."]
        for folder in folders:
            # Searched as one text: every decision does this, and a folder holds years of files.
            listing = "\n" + "\n".join(folder.names())
            folders += [folder / name for name in re.findall(r"\n(segment=.*)", listing)]
            if numbers := re.findall(r"_r(\d+)\.safetensors\.receipt\.json$", listing, re.M):
                ending = f"_r{max(map(int, numbers))}.safetensors"
                start = listing.partition(ending + RECEIPT_SUFFIX)[0].rpartition("\n")[2]
                with suppress(InputError):
                    yield read_receipt(folder / (start + ending))

    @contextmanager
    def staged(
        self, model: str, segment: str | None, day: date, release: int, data: bytes
    ) -> Iterator[Place]:
        """Write ``data`` under a hidden name, and give it its real name if the block succeeds."""
        hidden = self.folder(model, segment) / f".{uuid.uuid4().hex}.partial"
        final = self.file(model, segment, day, release)
        try:
            hidden.write(data)
            yield final
            hidden.move_to(final)
        finally:
            hidden.remove()


def _published(folder: Place) -> list[tuple[date, int, Place]]:
    matches = (_PUBLISHED.fullmatch(name) for name in folder.names())
    return [
        (date.fromisoformat(m[1]), int(m[2]), folder / m[0].removesuffix(RECEIPT_SUFFIX))
        for m in matches
        if m
    ]
