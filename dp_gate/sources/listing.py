"""Finding every file of a source. What cannot be listed is an error, never an omission."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import unquote

import fsspec

from dp_gate.sources.headers import SourceError

# Markers, checksums and footers that writers and file managers leave beside data.
_NO_RECORDS = re.compile(
    r"_SUCCESS|_(?:common_)?metadata|_(?:started|committed)_\d+|.*\.crc|\.DS_Store|Thumbs\.db"
    r"|desktop\.ini|\.git(?:keep|ignore|attributes)|.*_\$folder\$|\.~lock\..*#"
)
_CALENDAR = re.compile(r"[^=]*=\d{4}-\d\d-\d\d.*|(?:year|month|day|hour)=\d{1,4}", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    path: str
    named: bool  # by the user, rather than found in a folder
    filesystem: Any = None

    def open(self) -> IO[bytes]:
        if self.filesystem is None:
            return open(self.path, "rb")
        return cast("IO[bytes]", self.filesystem.open(self.path, "rb"))

    @property
    def partitions(self) -> dict[str, str | None]:
        """The values of the Hive folders, such as ``day=2026-01-04``, above this file."""
        pairs = (part.partition("=") for part in Path(self.path).parent.parts)
        return {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, equals, value in pairs
            if equals
        }


def shown(location: str) -> str:
    """A path or URL without credentials, or the partition values that could be ids."""
    location = re.sub(r"(?<=://).*@|\?[^/]*=.*", "", location) if "://" in location else location
    return "/".join(
        f"{part.partition('=')[0]}=…" if "=" in part and not _CALENDAR.fullmatch(part) else part
        for part in location.split("/")
    )


def unreadable(location: str, error: BaseException) -> SourceError:
    if isinstance(error, FileNotFoundError):
        return SourceError(
            f"{shown(location)} does not exist. Check the path, or try again if files were moving."
        )
    # A library's own text may quote a row or a signed URL.
    number = error.errno if isinstance(error, OSError) else None
    reason = os.strerror(number) if number else type(error).__name__
    return SourceError(
        f"{shown(location)} cannot be read ({reason}). "
        "Check that it is whole and that this user may read it."
    )


def list_files(location: str, base: Path) -> list[File]:
    try:
        if re.match(r"(?:file|local)://", location):
            location = location.partition("://")[2]
        if "://" in location:
            files = list(_remote(location))
        else:
            files = list(_local(base, os.path.expanduser(location)))
    except SourceError:
        raise
    except ImportError:
        raise SourceError(
            f"{shown(location)} needs a package for its protocol, such as s3fs, gcsfs or adlfs. "
            "Install it."
        ) from None
    except Exception as error:
        local = "://" not in location and getattr(error, "filename", None)
        raise unreadable(str(local or location), error) from None
    return [file for file in files if file.named or not _NO_RECORDS.fullmatch(Path(file.path).name)]


def _local(base: Path, location: str) -> Iterator[File]:
    path = base / location
    seen: set[tuple[int, int]] = set()
    if os.path.lexists(path) or not glob.has_magic(location):
        if path.is_dir():
            yield from _walk(path, seen)
        else:
            path.stat()
            yield File(str(path), named=True)
        return
    root = base / Path(location).anchor
    matches = list(_matches(root, Path(location).parts[bool(Path(location).anchor) :], set()))
    if not matches:
        raise FileNotFoundError
    for match in dict.fromkeys(matches):
        yield from _walk(match, seen)


def _matches(path: Path, pattern: tuple[str, ...], seen: set[Path]) -> Iterator[Path]:
    """Like ``glob``, which would pass over hidden files and the folders that it cannot read."""
    if not pattern:
        yield path
    elif not stat.S_ISDIR(path.stat().st_mode):
        return
    elif not glob.has_magic(pattern[0]):
        try:
            (path / pattern[0]).lstat()
        except FileNotFoundError:
            return
        yield from _matches(path / pattern[0], pattern[1:], seen)
    elif pattern[0] != "**":
        for child in sorted(path.iterdir()):
            if Path(child.name).match(pattern[0]):
                yield from _matches(child, pattern[1:], seen)
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        yield from _matches(path, pattern[1:], seen)
        for child in sorted(path.iterdir()):
            yield from _matches(child, pattern, seen)


def _walk(path: Path, seen: set[tuple[int, int]]) -> Iterator[File]:
    status = path.stat()  # follows links, and fails on a broken one
    if stat.S_ISREG(status.st_mode):
        yield File(str(path), named=False)
    elif not stat.S_ISDIR(status.st_mode):
        raise SourceError(f"{shown(str(path))} is neither a file nor a folder. Move it away.")
    elif (status.st_dev, status.st_ino) not in seen:
        seen.add((status.st_dev, status.st_ino))
        for child in sorted(path.iterdir()):
            yield from _walk(child, seen)


def _remote(url: str) -> Iterator[File]:
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.invalidate_cache()  # a long-lived process would otherwise see an old listing
    if "*" in path:
        pattern = re.compile(fsspec.utils.glob_translate(path))
        root = filesystem.info(path.partition("*")[0].rpartition("/")[0])
        matches = [
            file
            for file in _walk_remote(filesystem, root)
            if any(pattern.match(str(part)) for part in (file.path, *Path(file.path).parents))
        ]
        if not matches:
            raise FileNotFoundError
        yield from matches
    elif (entry := filesystem.info(path))["type"] == "directory":
        yield from _walk_remote(filesystem, entry)
    else:
        yield File(path, True, filesystem)


def _walk_remote(filesystem: Any, entry: dict[str, Any]) -> Iterator[File]:
    # fsspec's own walk and glob pass over the folders that they cannot list.
    if entry["type"] != "directory":
        yield File(entry["name"], False, filesystem)
        return
    for child in sorted(filesystem.ls(entry["name"], detail=True), key=lambda item: item["name"]):
        if child["name"].strip("/") != entry["name"].strip("/"):
            yield from _walk_remote(filesystem, child)
