import hashlib
import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from dp_gate import RefusedError
from dp_gate.gate.grant import Origin


def retrain(project, number, rows, *, warm=False, private=True):
    """Returns the receipt, and the ids that were trained on."""
    with project.gate.reserve("ranker", day=project.day(number), rows=rows) as grant:
        parent = grant.previous() if warm else None
        origin = Origin(parent=parent.receipt.release if parent else None)
        run = grant.start("training", origin=origin, private=private)
        grant.trained(safetensors.numpy.save)
        return grant.publish({"w": np.array([grant.release])}), set(run.rows["event_id"])


def with_ids(project, command, text, *more):
    (project.folder / "ids.txt").write_text(text)
    return project.cli(command, "interactions", "--ids", "ids.txt", *more)


def trace(project, text):
    return with_ids(project, "trace", text, "--json").json["records"][0]


def file_of(project, receipt):
    return project.folder / f"models/ranker/{receipt.day}_r{receipt.release}.safetensors"


def test_erased_record_is_dropped_without_a_violation_and_nothing_is_refunded(project):
    project.init()
    retrain(project, 0, project.rows(0))
    before = project.status().epsilon
    done = with_ids(project, "erase", "e0-0\ne1-1\ne0-0\n", "--json").json
    assert (done["erased"], done["never_seen"]) == (2, 1)
    assert with_ids(project, "erase", "e0-0", "--json").json["already_erased"] == 1
    assert project.status().epsilon == before
    rows = pd.concat([project.rows(0, 1), project.rows(0, per_day=1)])
    assert retrain(project, 1, rows)[1] == {"e0-1", "e0-2", "e1-0", "e1-2"}
    assert project.gate.check("ranker", day=project.day(0), rows=rows[:3]).reason == "bad_rows"
    assert b"e0-0" not in (project.folder / "ledger.db").read_bytes()


def test_outside_trainer_waits_until_a_scan_shows_the_erased_record_gone(project):
    gate = project.init()
    project.store(project.rows(0))
    gate.expire("interactions", day=project.day(0))
    with_ids(project, "erase", "e0-0")
    with pytest.raises(RefusedError, match="not been scanned since the last erasure"):
        gate.spend("ranker", day=project.day(0))
    gate.expire("interactions", day=project.day(0))
    with pytest.raises(RefusedError, match="shows erased records"):
        gate.spend("ranker", day=project.day(0))
    project.store(project.rows(0)[1:])
    gate.expire("interactions", day=project.day(0))
    assert gate.spend("ranker", day=project.day(0)).admitted


def test_erasing_a_unit_drops_its_later_records_too(project):
    unit = {"columns": ["user"], "renewal": "rotation", "max_rows": 5, "units_per_window": 9}
    project.init(dataset={"unit": unit})
    assert with_ids(project, "erase", "7\n", "--units").code == 0
    assert retrain(project, 1, project.rows(1, user=[7.0, 8.0, 7.0]))[1] == {"e1-1"}


@pytest.mark.parametrize(("text", "more"), [("", ()), ("\n\n", ()), ("a", ("--units",))])
def test_bad_list_erases_nothing(project, text, more):
    head = project.init().head()
    assert with_ids(project, "erase", text, *more).code == 2
    assert project.gate.head() == head


def test_trace_tells_gone_from_the_sources_from_gone_from_the_model(project):
    project.init(model={"window_days": 2})
    project.store(project.rows(1, 2))
    releases = [retrain(project, n, project.rows(n), warm=n < 3)[0].release for n in range(4)]
    found = trace(project, "e0-0")
    assert (found["gone_from_sources"], found["gone_from_models"]) == (True, False)
    assert [(c["release"], c["through"]) for c in found["carriers"]] == list(
        zip(releases, ["rows", "rows", "warm_start"], strict=False)
    )
    assert found["first_free"] == {"ranker": releases[3]}
    assert (found["cohort"], found["spend"]["releases"]) == ("2026-01-01", 2)
    assert trace(project, "e1-0")["sources"] == {"events": "present"}
    text = with_ids(project, "trace", "e0-0").out
    assert "1 only through a warm start" in text
    assert "e0-0" not in text

    before = project.status().epsilon
    assert project.cli("withdraw", *releases[:3], "--reason", "request 12").code == 0
    assert trace(project, "e0-0")["gone_from_models"]
    assert project.status().epsilon == before


def test_trace_warns_of_an_id_that_nothing_shows(project):
    unit = {"columns": ["user"], "renewal": "rotation", "max_rows": 5, "units_per_window": 9}
    project.init(dataset={"unit": unit})
    project.store(project.rows(1, user=[7, 8, 7]))
    retrain(project, 0, project.rows(0, user=[7, 8, 7]))
    assert [trace(project, id_)["recognized"] for id_ in ("e0-0", "e1-0", "7")] == [
        True,
        True,
        False,
    ]
    mistaken = " ".join(with_ids(project, "trace", "7").out.split())
    assert "A wrong id reads as gone" in mistaken
    assert "again with --units" in mistaken
    assert "wrong id" not in with_ids(project, "trace", "7", "--units").out


def test_source_that_cannot_be_read_is_not_called_gone(project):
    project.init()
    found = trace(project, "e0-0")
    assert (found["sources"], found["gone_from_sources"]) == ({"events": "unknown"}, False)


def test_record_never_seen_may_be_in_an_outside_trainers_model(project):
    gate = project.init()
    retrain(project, 0, project.rows(0))
    outside = gate.spend("ranker", day=project.day(0)).release
    assert [c["release"] for c in trace(project, "stranger")["carriers"]] == [outside]


@pytest.mark.parametrize("cold", [True, False])
def test_erasure_forces_one_cold_start_if_the_policy_asks(project, cold):
    project.init(model={"cold_start_after_erasure": cold})
    retrain(project, 0, project.rows(0))
    with_ids(project, "erase", "e0-0")
    second, third = (retrain(project, n, project.rows(0), warm=True)[0] for n in (1, 2))
    assert (second.parent is None, third.parent) == (cold, second.release)
    assert trace(project, "e0-0")["first_free"] == {"ranker": second.release if cold else None}


def test_verify_vouches_for_a_published_file_and_its_derived_copy_without_the_key(project):
    project.init()
    file = file_of(project, retrain(project, 0, project.rows(0))[0])
    copy = project.folder / "small.onnx"
    copy.write_bytes(b"quantized")
    assert project.cli("verify", copy).code == 3
    before = project.status().epsilon
    assert project.cli("derive", file, copy, "--how", "int8").code == 0
    assert project.status().epsilon == before
    (project.folder / "dp-gate.key").unlink()
    assert project.cli("verify", file, copy).code == 0


@pytest.mark.parametrize(
    "fault", ["bytes", "bytes_and_receipt", "mechanisms", "release", "withdrawn", "seeded"]
)
def test_verify_and_derive_refuse_a_file_that_the_ledger_does_not_vouch_for(project, fault):
    gate = project.init()
    receipt = retrain(project, 0, project.rows(0), private=fault != "seeded")[0]
    file = project.folder / "deploy.safetensors"
    file.write_bytes(b"other" if "bytes" in fault else file_of(project, receipt).read_bytes())
    edits = {
        "bytes_and_receipt": {"sha256": hashlib.sha256(b"other").hexdigest()},
        "mechanisms": {"mechanisms": {}},
        "release": {"release": 10**30},
    }
    said = receipt.model_dump(mode="json") | edits.get(fault, {})
    file.with_name(f"{file.name}.receipt.json").write_text(json.dumps(said))
    if fault == "withdrawn":
        gate.withdraw([receipt.release], reason="recalled")
    assert project.cli("verify", file).code == 3
    assert project.cli("derive", file, project.path, "--how", "copied").code == 3


def test_withdrawal_of_an_unknown_release_marks_none(project):
    project.init()
    receipt = retrain(project, 0, project.rows(0))[0]
    assert project.cli("withdraw", receipt.release, 999, "--reason", "x").code == 2
    assert project.cli("verify", file_of(project, receipt)).code == 0


def test_release_that_trained_and_was_never_published_may_have_made_a_model(project):
    gate = project.init()
    with gate.reserve("ranker", day=project.day(0), rows=project.rows(0)) as grant:
        grant.start("training")
    assert not trace(project, "e0-0")["gone_from_models"]


def test_record_that_only_fed_a_lookback_is_in_the_model(project):
    unit = {"columns": ["user"], "renewal": "rotation", "max_rows": 2, "units_per_window": 500}
    dataset = {"unit": unit, "row_inputs": "own_unit", "lookback_days": 10}
    gate = project.init(dataset=dataset, model={"window_days": 3})
    project.store(project.rows(-2, user=7))
    gate.expire("interactions", day=project.day(0))
    receipt, _ = retrain(project, 4, project.rows(4, user=7))
    for record in ("e-2-0", "e1-0"):  # from before the first day, and never seen
        assert [c["release"] for c in trace(project, record)["carriers"]] == [receipt.release]


def test_trace_says_that_a_periodic_units_spend_is_for_one_period(project):
    unit = {"columns": ["user"], "renewal": "period", "period": "week", "max_rows": 2}
    project.init(dataset={"unit": unit | {"units_per_window": 500}}, model={"window_days": 3})
    retrain(project, 0, project.rows(0, user=7))
    assert "spend per user in one week" in with_ids(project, "trace", "7", "--units").out
