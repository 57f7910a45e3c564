"""Open the Dagster UI on the demo's history: ``python -m example_pipeline.ui [--port 3000]``."""

import os
import sys
from pathlib import Path

from example_pipeline import instance
from example_pipeline.store import Store


def main() -> None:
    store = Store.open()
    if not (store.folder / "ledger.db").exists():
        sys.exit(f"There is no history in {store.folder} yet. Run `make demo` first.")
    print("The spend is under Catalog, in the asset dp_gate/flights/privacy_ledger.", flush=True)
    root = Path(__file__).resolve().parent.parent
    os.chdir(root)
    os.environ["DP_GATE_DEMO"] = str(store.folder)
    os.environ[instance.IN_UI] = "1"
    os.environ["DAGSTER_HOME"] = str(instance.home(store))
    # `dagster dev` starts the web server and the daemon by name.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["-m", "dagster", "dev", "-f", "definitions.py", "--host", "127.0.0.1"]
    os.execv(sys.executable, [sys.executable, *command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
