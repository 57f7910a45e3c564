"""Serve the dashboard. Airflow mounts a plugin's app with no login, so the app asks for one."""

from airflow.api_fastapi.core_api.security import requires_access_asset
from airflow.sdk.exceptions import AirflowNotFoundException
from fastapi import Depends, FastAPI
from fastapi.responses import HTMLResponse, PlainTextResponse, Response

from dp_gate import reporting
from dp_gate.airflow.hook import DpGateHook
from dp_gate.errors import DpGateError

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

# Whoever may read assets sees the same spend in their events.
app = FastAPI(dependencies=[Depends(requires_access_asset("GET"))], openapi_url=None)


@app.get("/")
def dashboard() -> Response:
    try:
        return HTMLResponse(reporting.dashboard(DpGateHook().get_conn()), headers=_HEADERS)
    except (DpGateError, AirflowNotFoundException) as error:
        return PlainTextResponse(f"dp-gate: {error}", status_code=503, headers=_HEADERS)
