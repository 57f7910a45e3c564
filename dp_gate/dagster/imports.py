"""Let a step import what its code location could.

Dagster has the location's folder on ``sys.path`` only while it loads the definitions. An import
inside a training function, which keeps torch out of other steps, would fail after the charge.
"""

import sys
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ImportPath:
    """Make one while the definitions load."""

    folders: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))

    def restore(self) -> None:
        sys.path[:0] = [folder for folder in self.folders if folder not in sys.path]
