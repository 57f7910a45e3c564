"""What Airflow learns of the provider. It must not import Airflow."""

from typing import Any


def provider_info() -> dict[str, Any]:
    return {
        "package-name": "dp-gate",
        "name": "dp-gate",
        "description": "Gate scheduled DP-SGD retrains on their composed privacy spend.",
        "connection-types": [
            {
                "connection-type": "dp_gate",
                "hook-class-name": "dp_gate.airflow.hook.DpGateHook",
                "hook-name": "dp-gate ledger",
                "ui-field-behaviour": {
                    "hidden-fields": [],
                    "relabeling": {"host": "PostgreSQL host", "schema": "Database"},
                    "placeholders": {"host": "Leave empty to use the policy's ledger.url"},
                },
                "conn-fields": {
                    # Airflow hides a field, in its API and its UI, if "secret" is in its name.
                    "secret_key": {
                        "label": "Ledger key",
                        "description": "64 hex digits. Leave empty to use the policy's key.",
                        "schema": {"type": ["string", "null"], "format": "password"},
                    }
                },
            }
        ],
        "task-decorators": [
            {"name": "gated_model", "class-name": "dp_gate.airflow.decorator.gated_model"}
        ],
        "notifications": ["dp_gate.airflow.notifier.DpGateNotifier"],
        "config": {
            "dp_gate": {
                "description": "The dashboard's ledger, and that of tasks which name no other.",
                "options": {
                    "policy": _option("The policy file. By default, $DP_GATE_POLICY."),
                    "conn_id": _option("A dp_gate connection with the ledger's URL and key."),
                },
            }
        },
    }


def _option(description: str) -> dict[str, str | None]:
    return {
        "description": description,
        "type": "string",
        "version_added": None,
        "example": None,
        "default": "",
    }
