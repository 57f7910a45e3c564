"""A page as plain text in blocks. The Markdown and the HTML are both made from it."""

from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["good", "warn", "bad"]


@dataclass(frozen=True)
class Paragraph:
    text: str
    kind: str = "paragraph"


@dataclass(frozen=True)
class Bullets:
    items: list[str]
    kind: str = "bullets"


@dataclass(frozen=True)
class Terms:
    """Labelled statements."""

    pairs: list[tuple[str, str]]
    kind: str = "terms"


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]
    kind: str = "table"


Block = Paragraph | Bullets | Terms | Table


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Document:
    title: str
    subtitle: str
    headline: str
    verdict: str
    tone: Tone
    lead: list[str]
    warnings: list[str]
    sections: list[Section]
