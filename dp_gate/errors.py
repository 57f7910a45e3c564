"""Errors that dp-gate raises on purpose. Each carries the exit code of the command line."""

from typing import ClassVar


class DpGateError(Exception):
    """An error whose message is written for the user and holds no id, key or feature value."""

    exit_code: ClassVar[int] = 2


class InputError(DpGateError):
    """A policy, an argument or a file is wrong. The ledger is unchanged."""


class PolicyError(InputError):
    """The policy is wrong. The message lists every problem with its key."""


class MissingExtraError(InputError, ImportError):
    """A feature needs packages that are not installed."""

    @classmethod
    def naming(cls, extra: str, feature: str) -> "MissingExtraError":
        return cls(
            f"{feature} needs the '{extra}' extra. In a clone of dp-gate, run: "
            f'pip install ".[{extra}]"'
        )


class UnsoundError(InputError):
    """What would run is not the mechanism that is charged."""


class GrantError(DpGateError):
    """A grant was used twice, past its limits, or after its lease was lost."""

    exit_code = 3


class UngatedError(DpGateError):
    """The ledger does not vouch for a model file."""

    exit_code = 3


class PrivateRowsError(DpGateError):
    """An audit was offered rows that are, or may be, private."""

    exit_code = 3


class NotAppliedError(DpGateError):
    """The policy file has changes that wait for ``dp-gate apply``, or that it cannot record."""

    exit_code = 3


class LedgerExistsError(DpGateError):
    """A ledger would have been created where there is one."""

    exit_code = 3


class LedgerError(DpGateError):
    """The ledger cannot be relied on, so nothing is spent."""

    exit_code = 4


class LedgerMissingError(LedgerError):
    """There is no ledger, or no key, where the policy says."""


class LedgerUnreachableError(LedgerError):
    """The database did not answer. Trying again may work."""


class LedgerDamagedError(LedgerError):
    """The ledger was edited, cut short, replaced, or paired with the wrong key."""
