"""The ``dp-gate`` command."""


def main() -> None:
    from dp_gate.cli.app import run

    run()
