"""Start one of a grant's mechanisms, and add the noise that it was charged for."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dp_gate.accounting.mechanisms import Gaussian, Thresholded, describe
from dp_gate.errors import InputError, UnsoundError
from dp_gate.gate.grant import Grant
from dp_gate.noise import Floats, Noise
from dp_gate.statistics.readers import Reader
from dp_gate.statistics.values import Indices, Values


@dataclass(frozen=True, kw_only=True, repr=False)
class Started:
    mechanism: Gaussian | Thresholded
    noise: Noise
    columns: list[Values]
    """What each reader gave."""
    units: Indices
    max_rows: int

    def noisy(self, sums: Floats, *, parts: int = 1) -> tuple[Floats, float]:
        """``sums`` with noise, and the noise's standard deviation.

        A row may add a vector of length at most 1 to each of ``parts`` disjoint sets of cells,
        so √parts in all. By the triangle inequality, a unit adds at most ``max_rows`` times that.
        """
        std = self.mechanism.noise_multiplier * self.max_rows * math.sqrt(parts)
        return self.noise.add_gaussian(sums, std=std), std


def start(
    grant: Grant,
    name: str,
    readers: Sequence[Reader],
    noise: Noise | None,
    kind: type[Gaussian | Thresholded] = Gaussian,
) -> Started:
    """Make every check that needs no private row, then start and read the rows."""
    if not isinstance(grant, Grant):
        raise InputError(f"{name!r} needs a grant from gate.reserve(), not {type(grant).__name__}")
    mechanism = grant.mechanism(name)
    if not isinstance(mechanism, Gaussian | Thresholded) or not isinstance(mechanism, kind):
        delta = "a delta" if kind is Thresholded else "no delta"
        raise UnsoundError(
            f"{name!r} is charged as {describe(mechanism)}, which is not what would run. Reserve "
            f"it as {kind.__name__}(...), or list it in the policy with {delta}."
        )
    noise = Noise() if noise is None else noise
    if not isinstance(noise, Noise):
        raise InputError("noise must be left out, or be Noise.seeded_for_tests(seed) in a test")
    with warnings.catch_warnings(action="ignore"):  # Such as the logarithm of an outlier.
        for reader in readers:
            reader.rehearse(grant.columns, by_unit=grant.max_rows_per_unit > 1)
    run = grant.start(name, private=noise.private)
    return Started(
        mechanism=mechanism,
        noise=noise,
        columns=[reader.read_private(run.rows, run.units) for reader in readers],
        units=np.arange(len(run.rows), dtype=np.int64) if run.units is None else run.units,
        max_rows=grant.max_rows_per_unit,
    )
