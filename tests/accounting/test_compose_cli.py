"""The compose and group commands."""

import json

import pytest
import typer
from typer.testing import CliRunner

from dp_gate.cli.compose import compose, group
from dp_gate.errors import InputError

app = typer.Typer()
app.command()(compose)
app.command()(group)

UNIT = '[{"kind": "gaussian", "sigma": 1}]'  # ε 4.37717… at δ 1e-5


def run(line, *arguments, stdin=None):
    invoked = CliRunner().invoke(app, [*line.split(), *arguments], stdin, catch_exceptions=False)
    assert invoked.exit_code == 0
    return invoked.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_repeated_events_in_a_file_add_up(tmp_path, encoding):
    file = tmp_path / "events.json"
    events = [{"kind": "gaussian", "sigma": 2}, {"kind": "gaussian", "sigma": 2.0, "count": 3.0}]
    file.write_text(json.dumps(events), encoding=encoding)
    total = json.loads(run("compose --delta 1e-5 --json", str(file)))
    assert (total["schema_version"], total["releases"], total["delta"]) == (1, 4, 1e-5)
    assert 4.3771780956 <= total["tight"] <= 4.3771780957
    assert total["tight"] < total["renyi"] < total["basic"] < total["advanced"]


def test_the_text_names_each_method_and_rounds_up():
    text = " ".join(run("compose - --delta 1e-5 --records 50000", stdin=UNIT).split())
    assert "basic 4.378 1e-5" in text
    assert "tight 4.378 1e-5" in text
    assert "fixed in advance" in text
    assert "advantage: at most 38.30%" in text
    assert "δ × 50,000 records = 0.5, which is not negligible" in text


def test_a_fallback_is_announced():
    events = '[{"kind": "dpsgd", "q": 0.001, "sigma": 1, "steps": 1e12, "count": 1000}]'
    assert "so the Rényi bound stands" in run("compose - --delta 1e-9", stdin=events)


def test_an_unbounded_total_says_why():
    claims = '[{"kind": "claimed", "epsilon": 1.9, "delta": 1e-9, "count": 180}]'
    assert "compose to 1.8e-7, so no ε holds" in run("compose - --delta 1e-9", stdin=claims)
    exposed = run("compose - --delta 1e-9 --json", stdin='[{"kind": "no_privacy"}]')
    assert json.loads(exposed)["tight"] == "Infinity"


@pytest.mark.parametrize(
    ("event", "problem"),
    [
        ('{"kind": "gaussian", "sigma": NaN}', "not nan"),
        ('{"kind": "gaussian", "sigma": -1}', "sigma must be .* not -1"),
        ('{"kind": "dpsgd", "q": 2, "sigma": 1, "steps": 1}', "q must be .* not 2"),
        ('{"kind": "gaussian", "sigma": true}', "not True"),
        ('{"kind": "gaussian", "sigma": 1' + "0" * 400 + "}", r"at most 1e\+12, not 10+\.\.\.0+"),
        ('{"kind": "gaussian", "sigma": 1, "count": true}', "count must be"),
        ('{"kind": "gaussian", "sigma": 1, "count": 0}', "count must be"),
        ('{"kind": "gaussian", "sigma": 1, "count": 1.5}', "count must be"),
        ('{"kind": "gaussian", "sigma": 1, "cuont": 9}', "unknown key 'cuont'"),
        ('{"kind": "magic"}', "unknown mechanism kind"),
        ("3", "must be an object"),
    ],
    ids=range(11),
)
def test_each_bad_event_is_named_by_its_position(event, problem):
    events = f'[{event}, {{"kind": "laplace", "scale": 1}}, {event}]'
    with pytest.raises(InputError, match=f"event 1: .*{problem}.*\n  event 3: "):
        run("compose - --delta 1e-9", stdin=events)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", "[{", '[{"kind": "laplace", "scale": 1, "count": 9, "count": 1}]']
)
def test_anything_but_a_list_of_events_is_refused(text):
    with pytest.raises(InputError, match="standard input"):
        run("compose - --delta 1e-9", stdin=text)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        run("compose --delta 1e-9", str(tmp_path / "absent.json"))


def test_group_turns_vacuous_at_twelve_records():
    eleven = json.loads(run("group --epsilon 1.9 --delta 1e-9 --size 11 --json"))
    assert (eleven["epsilon"], eleven["vacuous"]) == (pytest.approx(20.9), False)
    assert eleven["delta"] == pytest.approx(0.2099, abs=1e-4)
    assert "vacuous" in run("group --epsilon 1.9 --delta 1e-9 --size 12")


def test_group_adds_the_tighter_figure_when_given_the_mechanisms():
    events = '[{"kind": "gaussian", "sigma": 3}]'
    text = run("group --epsilon 1.28 --delta 1e-5 --size 3 --mechanisms -", stdin=events)
    assert "by tight composition: ε 4.378 at δ 1e-5" in text
