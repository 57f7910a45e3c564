"""The dashboard as a page in Airflow's UI, and the run's day for templates."""

from datetime import date
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow.plugins_manager import AirflowPlugin
from airflow.sdk import Context, conf
from jinja2 import pass_context

from dp_gate.airflow import runs

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

_PREFIX = "/dp-gate"


async def _serve(scope: "Scope", receive: "Receive", send: "Send") -> None:
    """Every task loads this module, and only the API server should pay for importing the page."""
    from dp_gate.airflow.page import app

    await app(scope, receive, send)


def _view() -> dict[str, Any]:
    root = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
    return {
        "name": "Privacy budget",
        "href": f"{root}{_PREFIX}/",
        "url_route": "dp-gate",
        "destination": "nav",
        "category": "browse",
    }


@pass_context
def logical_day(context: Context) -> date:
    """``{{ macros.dp_gate.logical_day() }}``. Under most schedules ``{{ ds }}`` is a day later."""
    return runs.logical_day(context)


class DpGatePlugin(AirflowPlugin):
    name = "dp_gate"
    fastapi_apps = [{"name": "dp-gate", "app": _serve, "url_prefix": _PREFIX}]  # noqa: RUF012
    external_views = [_view()]  # noqa: RUF012
    macros = [logical_day]  # noqa: RUF012
