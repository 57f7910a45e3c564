"""How long a plan and a forecast take, against the gate's own quote for the same ledger.

Run: python benchmarks/planning.py [--json]
Times are processor seconds, after imports. Each case starts with empty caches.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from dp_gate import Gate
from dp_gate.gate.quote import quote
from dp_gate.gate.request import Request
from dp_gate.history.importing import import_history
from dp_gate.planning import forecast
from dp_gate.planning.solve import KEYS, Unknown, solve, use

PLAN_TARGET_SECONDS = 2.0
FIRST_DAY = date(2026, 1, 1)
COHORTS = 180

POLICY = f"""
[ledger]
url = "sqlite:///ledger.db"

[datasets.interactions]
id_columns = ["event_id"]
time_column = "occurred_at"
row_inputs = "own_record"
first_day = {FIRST_DAY}
retention_days = {COHORTS}
rows_per_day = 22778
budget = {{ epsilon = 8.0, delta = 1e-9 }}
sources.events = {{ kind = "files", path = "events" }}

[models.ranker]
dataset = "interactions"
window_days = {COHORTS}
sample_rate = 0.001
steps = 1000
noise_multiplier = 0.741
max_grad_norm = 1.0
"""


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def fill(folder: Path) -> float:
    """Create the ledger, and give the time of importing a release a day into it."""
    (folder / "dp-gate.toml").write_text(POLICY)
    days = (FIRST_DAY + timedelta(days=number) for number in range(COHORTS))
    rows = "".join(f"{day},{COHORTS},0.001,0.741,1000\n" for day in days)
    (folder / "past.csv").write_text("day,window_days,q,sigma,steps\n" + rows)
    gate = Gate.open(folder)
    gate.init()
    return seconds(partial(import_history, gate.ledger, folder / "past.csv"))


def time_plan(folder: Path, unknown: Unknown) -> float:
    policy = Gate.open(folder).policy

    def plan() -> None:
        solved = solve(policy, "interactions", unknown)
        assert solved is not None
        use(solved, "interactions")
        use(policy, "interactions")

    return seconds(plan)


def time_forecast(folder: Path, noise: float | str) -> tuple[float, float]:
    """The forecast's time, and that of a whole quote for each of its days."""
    gate = Gate.open(folder)
    policy = gate.policy.with_model("ranker", noise_multiplier=noise)
    with gate.ledger.read() as snapshot:
        books = snapshot.books
    start = time.process_time()
    found = forecast(books, policy, "interactions")
    taken = time.process_time() - start
    request = Request(model="ranker", day=found.start, rows="handed_out")
    return taken, seconds(lambda: [quote(books, policy, request) for _ in found.points])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    import dp_accounting  # noqa: F401  (start-up is not what is measured)

    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for unknown in KEYS:
            (folder / "dp-gate.toml").write_text(POLICY)
            with ProcessPoolExecutor(1) as pool:
                figures[f"plan, {unknown}"] = pool.submit(time_plan, folder, unknown).result()
        with ProcessPoolExecutor(1) as pool:
            figures[f"import of {COHORTS} releases"] = pool.submit(fill, folder).result()
        for noise in (0.741, "auto"):
            with ProcessPoolExecutor(1) as pool:
                taken, quoted = pool.submit(time_forecast, folder, noise).result()
            figures[f"forecast, noise {noise}"] = taken
            figures[f"a quote for each of its days, noise {noise}"] = quoted
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        print("\n".join(f"{value:6.2f} s  {label}" for label, value in figures.items()))
    slowest = max(value for label, value in figures.items() if label.startswith("plan"))
    return int(slowest > PLAN_TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
