"""The secret that pseudonyms and the ledger's seals rest on. It never enters the database."""

import functools
import hmac
import logging
import os
import secrets
from pathlib import Path

from dp_gate.errors import LedgerDamagedError, LedgerMissingError, LedgerUnreachableError
from dp_gate.files import write_atomically
from dp_gate.policy import Policy


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._seal = self._derive("seal")

    @property
    def ledger_id(self) -> str:
        """Names the ledger that this key belongs to, and gives nothing of the key away."""
        return self._derive("ledger id").hex()[:16]

    def for_pseudonyms(self, dataset_id: str, of: str) -> bytes:
        return self._derive(f"pseudonyms/{of}/{dataset_id}")

    def seal(self, text: str) -> str:
        return hmac.digest(self._seal, text.encode(), "sha256").hex()[:32]

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, f"dp-gate/1/{purpose}".encode(), "sha256")


def key_path(policy: Policy) -> Path:
    return Path(policy.locate(policy.ledger.key_file))


def find_key(policy: Policy) -> Key | None:
    """The policy's key, or None on a host that was not given it."""
    if policy.ledger.key is not None:
        where = f"the environment variable {policy.ledger.key.env}"
        text = os.environ.get(policy.ledger.key.env) or None
    else:
        where = str(key_path(policy))
        try:
            text = key_path(policy).read_text(encoding="utf-8-sig", errors="replace")
            if os.name == "posix" and key_path(policy).stat().st_mode & 0o004:
                _warn_of_open_key(where)
        except OSError:
            text = None
    if text is None:
        return None
    try:
        secret = bytes.fromhex(text.strip())
    except ValueError:
        secret = b""
    if len(secret) != 32:
        raise LedgerDamagedError(f"{where} does not hold a dp-gate key, which is 64 hex digits")
    return Key(secret)


@functools.cache
def _warn_of_open_key(path: str) -> None:
    """Once, and no refusal: mounted secrets often come with a mode that nobody can change."""
    logging.getLogger("dp_gate").warning(
        "Every user of this host can read the ledger's key. Run: chmod 600 %s", path
    )


def require_key(policy: Policy) -> Key:
    if key := find_key(policy):
        return key
    if policy.ledger.key is not None:
        raise LedgerMissingError(
            f"the ledger's key is read from {policy.ledger.key.env}, which is not set. For a new "
            "ledger, make one with `openssl rand -hex 32`."
        )
    raise LedgerMissingError(
        f"cannot read the ledger's key at {key_path(policy)}. Put back the key that "
        "`dp-gate init` made, readable by this user. If it is lost, point ledger.url at an empty "
        "database and run `dp-gate recover`."
    )


def ensure_key(policy: Policy) -> Key:
    """The policy's key, made first if there is none. Only its owner can read the file."""
    path = key_path(policy)
    if policy.ledger.key is None and not path.exists():
        try:
            write_atomically(path, secrets.token_hex(32).encode() + b"\n", private=True)
        except OSError as error:
            raise LedgerUnreachableError(f"cannot write the key {path}: {error.strerror}") from None
    return require_key(policy)
