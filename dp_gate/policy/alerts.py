"""Where alerts go."""

from dp_gate.policy.fields import Table


class Alerts(Table):
    pass
