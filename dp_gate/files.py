"""Durable, all-or-nothing file writes, on a local disk or through fsspec."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dp_gate.errors import InputError


@dataclass(frozen=True)
class Place:
    """A file or folder, named by a local path or an fsspec URL."""

    location: str

    def __str__(self) -> str:
        scheme, found, rest = self.location.partition("://")
        host, slash, path = rest.partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}" if found else self.location

    def __truediv__(self, name: str) -> "Place":
        return Place(posixpath.join(self.location, name))

    def suffixed(self, suffix: str) -> "Place":
        return Place(self.location + suffix)

    def exists(self) -> bool:
        system, path = self._open()
        return bool(system.exists(path))

    def is_folder(self) -> bool:
        system, path = self._open()
        return bool(system.isdir(path))

    def names(self) -> list[str]:
        """What a folder holds. A missing folder holds nothing."""
        try:
            if self._is_local:
                return os.listdir(self.location)
            system, path = self._open()
            system.invalidate_cache(path)
            return [posixpath.basename(name.rstrip("/")) for name in system.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self) -> bytes:
        if self._is_local:
            return Path(self.location).read_bytes()
        system, path = self._open()
        return bytes(system.cat_file(path))

    def write(self, data: bytes) -> None:
        """Readers see the whole of ``data`` or none of it."""
        if self._is_local:
            write_atomically(Path(self.location), data)
            return
        system, path = self._open()
        system.makedirs(posixpath.dirname(path), exist_ok=True)
        system.pipe_file(path, data)

    def move_to(self, target: "Place") -> None:
        if self._is_local:
            os.replace(self.location, target.location)
            _sync_folder(Path(target.location).parent)
            return
        system, path = self._open()
        system.mv(path, target._open()[1])

    def remove(self) -> None:
        system, path = self._open()
        with suppress(FileNotFoundError, NotADirectoryError):
            system.rm_file(path)

    @property
    def _is_local(self) -> bool:
        return "://" not in self.location

    def _open(self) -> tuple[Any, str]:
        import fsspec

        if self._is_local:
            return fsspec.filesystem("file"), os.path.abspath(self.location)
        try:
            system, path = fsspec.core.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot open {self}: {error}") from None
        return system, path


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    with writing_atomically(path, private=private) as file:
        file.write(data)


@contextmanager
def writing_atomically(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Write a local file durably. With ``private``, only its owner can ever read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(hidden, flags, 0o600 if private else 0o666), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(hidden, path)
    finally:
        hidden.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network and Windows file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
