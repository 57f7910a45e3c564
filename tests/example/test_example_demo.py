"""The whole demo, and its history in a real browser."""

import os
import re
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest

from example_pipeline.store import Store
from tests.dagster.server import serve, wait_for
from tests.services import free_port

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
MODEL = dg.AssetKey(["dp_gate", "flights", "late_arrival"])


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A short replay and then a whole one in the same folder, as running it twice must work."""
    folder = tmp_path_factory.mktemp("demo")
    env = os.environ | {"DP_GATE_DEMO": str(folder), "COLUMNS": "80"}
    for options in (["--days", "1"], []):
        command = [sys.executable, "-m", "example_pipeline.demo", *options]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    gate = Store.open(folder).gate
    return SimpleNamespace(
        folder=folder, gate=gate, out=done.stdout, history=gate.history("flights")
    )


def on(demo, day):
    """The day's entries, each as its reason or else its decision."""
    own = demo.history[demo.history["day"] == day]
    return list(own["reason"].fillna(own["decision"]))


def test_releases_compose_to_five_times_the_flattering_figure(demo):
    first = demo.history.head(21)
    assert list(first["releases"]) == list(range(1, 22))
    assert first["budget_used"].iloc[-1] == pytest.approx(21 * first["budget_used"].iloc[0])
    alone, composed = re.search(r"06-21 +admitted +(\S+) +(\S+) +21 ", demo.out).groups()
    assert 5 * float(alone) < first["epsilon"].iloc[-1] <= float(composed) <= 1


def test_cohorts_are_deleted_and_reset_on_the_day_that_they_are_due(demo):
    resets = demo.history[demo.history["decision"] == "reset"]
    cohorts = [date(2013, 6, number) for number in range(1, 22)]
    assert list(resets["cohorts"]) == list(map(str, cohorts))
    assert list(resets["day"]) == [cohort + timedelta(days=21) for cohort in cohorts]
    for source in ("events", "features"):
        assert min((demo.folder / "data" / source).iterdir()).name == "2013-06-22.parquet"


def test_the_third_extra_retrain_is_blocked_with_no_materialization_and_no_file(demo):
    assert on(demo, date(2013, 6, 25)) == ["reset", *["admitted"] * 3, "over_budget"]
    assert len(list((demo.folder / "models/late_arrival").glob("2013-06-25_*.safetensors"))) == 3
    with dg.DagsterInstance.from_config(str(demo.folder / "dagster")) as instance:
        made = instance.fetch_materializations(MODEL, limit=100).records
    assert [record.partition_key for record in made].count("2013-06-25") == 3
    assert len(made) == 42 + 2


def test_a_purge_that_misses_the_snapshot_blocks_until_it_is_purged(demo):
    assert on(demo, date(2013, 7, 1)) == ["expiry_unconfirmed", "reset", "admitted"]
    assert "features still holds records of 2013-06-10" in " ".join(demo.out.split())


def test_retired_records_under_fresh_timestamps_are_refused(demo):
    assert on(demo, date(2013, 7, 7)) == ["reset", "bad_rows", "admitted"]


def test_the_table_has_a_line_for_every_run_and_the_ledger_verifies(demo):
    lines = re.findall(r"^\d\d-\d\d .* [\d.]+%", demo.out, re.MULTILINE)
    assert len(lines) == 42 + 3 + 1 + 1
    demo.gate.verify()


@pytest.fixture(scope="module")
def ui(demo):
    command = [sys.executable, "-m", "example_pipeline.ui"]
    env, log = {"DP_GATE_DEMO": str(demo.folder)}, demo.folder / "ui.log"
    with serve(command, port=free_port(), log=log, env=env, cwd=ROOT) as server:
        yield server


@pytest.fixture(scope="module")
def ledger_page(ui, browser):
    context = browser.new_context(viewport={"width": 1280, "height": 1000})
    context.route(lambda url: not url.startswith(ui.url), lambda route: route.abort())
    context.set_default_timeout(240_000)
    page = context.new_page()
    page.goto(f"{ui.url}/assets/dp_gate/flights/privacy_ledger")
    yield page
    context.close()


@pytest.mark.parametrize(
    "title", ["Composed ε per day", "Spend per cohort", "Releases and their cohorts"]
)
def test_the_ui_shows_each_chart_whole_and_at_its_own_size(ledger_page, title):
    ledger_page.get_by_role("button", name="Table").click()
    ledger_page.get_by_role("row").filter(has_text=title).get_by_text("[Show Markdown]").click()
    dialog = ledger_page.get_by_role("dialog")
    chart = dialog.get_by_alt_text(title)
    drawn, shown = chart.evaluate("async e => (await e.decode(), [e.naturalWidth, e.width])")
    room = chart.evaluate("e => e.parentElement.clientWidth")
    dialog.get_by_role("button", name="Close").click()
    dialog.wait_for(state="hidden")
    assert 400 <= drawn == shown <= room


def test_the_ui_plots_four_figures_for_each_days_partition(ledger_page):
    with ledger_page.expect_response(re.compile("AssetPartitionEventsQuery")) as asked:
        ledger_page.get_by_role("button", name="Plots").click()
    made = asked.value.json()["data"]["assetNodeOrError"]["latestMaterializationByPartition"]
    assert len(list(filter(None, made))) == 42
    ledger_page.locator("canvas").nth(3).wait_for()
    assert ledger_page.locator("canvas").count() == 4
    for key in ("composed_epsilon", "budget_used_percent", "releases_covered", "days_of_headroom"):
        assert key in ledger_page.inner_text("body")


def test_the_daemon_of_the_ui_runs_the_alert_sensor(ui):
    query = """{ sensorOrError(sensorSelector: {repositoryLocationName: "definitions.py",
        repositoryName: "__repository__", sensorName: "dp_gate_alerts"}) { ... on Sensor {
        sensorState { ticks(statuses: [SKIPPED, FAILURE]) { status skipReason } } } } }"""
    tick, *_ = wait_for(lambda: ui.ask(query)["sensorState"]["ticks"], "a tick")
    assert tick["status"] == "SKIPPED"
    assert "0 incidents open" in tick["skipReason"]
