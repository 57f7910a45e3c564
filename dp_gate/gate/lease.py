"""Keep a grant's lease alive for as long as its process is."""

import threading
import time
from collections.abc import Callable

from dp_gate.errors import LedgerError


class Lease:
    def __init__(self, renew: Callable[[], bool], seconds: float) -> None:
        self._renew = renew
        self._seconds = seconds
        self._until = time.monotonic() + seconds
        self._stopped = threading.Event()
        threading.Thread(target=self._keep, name="dp-gate lease", daemon=True).start()

    @property
    def lost(self) -> bool:
        """As far as this process knows. The ledger has the last word, when a model is published."""
        return time.monotonic() >= self._until

    def stop(self) -> None:
        self._stopped.set()

    def _keep(self) -> None:
        while not self._stopped.wait(self._seconds / 5) and not self.lost:
            asked = time.monotonic()
            try:
                self._until = asked + self._seconds if self._renew() else asked
            except LedgerError:
                continue  # an outage that is shorter than the lease costs nothing
