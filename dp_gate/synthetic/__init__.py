"""Made-up rows on which the user's code is tried before a grant starts."""

from dp_gate.synthetic.known_text import with_known_text
from dp_gate.synthetic.rows import frame, gapped, guesses, holds_objects, is_a_bug

__all__ = ["frame", "gapped", "guesses", "holds_objects", "is_a_bug", "with_known_text"]
