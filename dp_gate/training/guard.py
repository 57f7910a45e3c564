"""Run the user's code on private rows without letting its errors quote them."""

import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

from dp_gate.errors import DpGateError

T = TypeVar("T")


def on_private_rows(what: str, call: Callable[[], T]) -> T:
    """Return ``call()``. Of an error, keep the type and the place and drop the message."""
    try:
        with warnings.catch_warnings(action="ignore"):  # A warning may quote the rows too.
            return call()
    except DpGateError:
        raise
    except Exception as error:
        kind = type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)
    places = "".join(f"\n  {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames[1:])
    # Raised outside the handler, so that not even __context__ holds the original.
    raise DpGateError(
        f"{what} raised {kind} on the private rows. Its message is withheld, as it may quote "
        "them, and the release stays charged. To see it, run the same code on public rows, for "
        f"instance with training.check(..., example=public_rows). It came from:{places}"
    )
