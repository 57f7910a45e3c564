"""A dataset's history as a table."""

from typing import Any

import pandas as pd

from dp_gate import days
from dp_gate.accounting.budget import Reading
from dp_gate.ledger.entries import End, Refusal, Release, Reset
from dp_gate.ledger.transaction import Snapshot

COLUMNS = [
    *("entry", "at", "day", "model", "segment", "decision", "reason", "outcome", "cohorts"),
    *("epsilon", "delta", "order", "releases", "budget_used", "budget_epsilon"),
    *("sample_rate", "noise_multiplier", "steps"),
]


def history(ledger: Snapshot, name: str) -> pd.DataFrame:
    """``decision`` is admitted, imported, refused or reset. The figures are the spend after it."""
    dataset = ledger.state.dataset(name).id
    rows: dict[int, dict[str, Any]] = {}
    for entry in ledger.log():
        row: dict[str, Any] = {}
        match body := entry.body:
            case Release():
                for charge in (c for c in body.charges if c.dataset == dataset):
                    ran = next((m for m in body.mechanisms.values() if m["kind"] == "dpsgd"), {})
                    row = _figures(charge.after) | {
                        "decision": "imported" if body.rows == "imported" else "admitted",
                        "reason": body.would_refuse,
                        "outcome": "open" if body.rows == "handed_out" else "finished",
                        "cohorts": days.describe(charge.cohorts),
                        "sample_rate": ran.get("q"),
                        "noise_multiplier": ran.get("sigma"),
                        "steps": ran.get("steps"),
                    }
            case Refusal() if dataset in body.standing:
                row = _figures(body.standing[dataset])
                row |= {"decision": "refused", "reason": body.reason}
            case Reset() if body.dataset == dataset:
                row = _figures(body.after)
                row |= {"decision": "reset", "cohorts": days.describe(body.cohorts)}
            case End() if body.release in rows:
                rows[body.release]["outcome"] = body.outcome
        if row:
            about = {key: getattr(body, key, None) for key in ("day", "model", "segment")}
            rows[entry.seq] = {"entry": entry.seq, "at": entry.at} | about | row
    table = pd.DataFrame(list(rows.values()), columns=COLUMNS)
    return table.astype({"order": "Int64", "steps": "Int64"})


def _figures(reading: Reading) -> dict[str, Any]:
    keys = ("epsilon", "delta", "order", "releases", "budget_used", "budget_epsilon")
    return {key: getattr(reading, key) for key in keys}
