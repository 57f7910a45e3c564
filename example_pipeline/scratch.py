"""Clear the demos' folder for a replay. Never do this to a real ledger."""

import os
import shutil
import sys
from pathlib import Path

from example_pipeline.store import Store

_OWN_FILES = ("dp-gate.toml", "dp-gate.key", "ledger.db", "ledger.db-journal")
_OWN_FOLDERS = ("dp-gate.head", "data", "models")
_MARK = "replay.txt"


def start_afresh(*also: str) -> Store:
    """Remove what an earlier replay wrote, with the names in ``also``, and nothing else."""
    store = Store.open()
    folder, policy = store.folder, Path(__file__).with_name("dp-gate.toml").read_bytes()
    unused = list(folder.iterdir()) == [store.policy] and store.policy.read_bytes() == policy
    if os.environ.get("DP_GATE_DEMO") and not (unused or (folder / _MARK).exists()):
        sys.exit(f"{folder} has files that no replay wrote. Set DP_GATE_DEMO to an empty folder.")
    (folder / _MARK).write_text("The next replay deletes this one's ledger, data and models.\n")
    for path in (folder / name for name in (*_OWN_FILES, *_OWN_FOLDERS, *also)):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    store = Store.open()
    store.gate.init()
    return store
