import shlex
import subprocess
import sys

import pandas as pd
import pytest

RECIPE = """
import itertools
import pandas as pd
from torch import nn
from dp_gate import training
from dp_gate.noise import Noise

seeds = itertools.count()

def encode(rows):
    return rows[["x"]].assign(hour=rows["occurred_at"].dt.hour / 24), rows["y"]

def train(grant):
    print("this is no JSON")
    loss, noise = nn.CrossEntropyLoss(reduction="none"), Noise.seeded_for_tests(next(seeds))
    return training.fit(grant, nn.Linear(2, 2), features=encode, loss=loss, noise=noise)

def load():
    return pd.read_parquet("public.parquet")
"""


@pytest.fixture
def audit(small, rows):
    small.init()
    (small.folder / "audited_recipe.py").write_text(RECIPE)
    rows.to_parquet(small.folder / "public.parquet")
    rows.to_csv(small.folder / "public.csv", index=False)

    def run(rows="public.parquet", *more, declared=("--rows-are", "synthetic")):
        size = "--canaries", 400, "--releases", 1, "--seed", 0
        recipe = "--recipe", "audited_recipe:train"
        return small.cli("audit", "ranker", *recipe, "--rows", rows, *declared, *size, *more)

    yield run
    sys.modules.pop("audited_recipe", None)


@pytest.mark.parametrize("source", ["public.parquet", "public.csv", "audited_recipe:load"])
def test_rows_come_typed_from_a_file_or_a_function(audit, source):
    result = audit(source, "--json")
    assert result.code == 0, result.err
    assert (result.json["units"], result.json["failed"]) == (900, False)


def test_refuted_claim_exits_3_and_reaches_the_report(audit, small, too_little_noise):
    passed = audit()
    assert "No attack on ranker refutes the claim" in passed.out
    assert "δ 1e-8, tight, 1 release" in passed.out
    too_little_noise()
    failed = audit()
    assert failed.code == 3
    assert "The audit of ranker failed" in failed.out
    assert "The audit contradicts the claim" in small.cli("report", "ranker").out


def test_bare_command_of_the_page_prints_one_that_repeats_the_audit(audit, small, notes):
    assert "For example" in small.cli("audit", "ranker").err
    (small.folder / "public.csv").rename(small.folder / "it's public.csv")
    audit("it's public.csv")
    bare = small.cli("audit", "ranker")
    assert bare.code == 2
    assert small.cli(*shlex.split(bare.err.splitlines()[-1])[1:]).code == 0
    assert [(note["canaries"], note["releases"]) for note in notes(small.gate)] == [(400, 1)] * 2


@pytest.mark.parametrize("declared", [(), ("--rows-are", "private")])
def test_rows_that_are_not_declared_public_or_synthetic_are_refused(audit, declared):
    result = audit(declared=declared)
    assert result.code == 3
    assert "not declared public or synthetic" in result.err


@pytest.mark.parametrize(
    "path", ["data/events", "data", "data/events/rows.parquet", "data/*/*.parquet", "link.parquet"]
)
def test_source_is_refused_by_any_path_even_before_the_ledger_has_seen_it(audit, small, rows, path):
    small.store(rows)
    (small.folder / "link.parquet").symlink_to(small.folder / "data/events/rows.parquet")
    result = audit(path)
    assert result.code == 3
    assert "datasets.interactions.sources.events" in result.err


def test_function_that_is_a_source_is_refused(audit, small):
    small.edit(dataset={"sources": {"more": {"kind": "python", "function": "audited_recipe:load"}}})
    assert "sources.more" in audit("audited_recipe:load").err


@pytest.mark.parametrize("how", ["scanned", "erased"])
def test_copy_with_one_known_id_is_refused_without_naming_it(audit, small, rows, notes, how):
    private = small.rows(0, per_day=1).assign(event_id="made-up-417")
    if how == "scanned":
        small.store(private)
        small.gate.scan("interactions", "events", day=small.day(0))
    else:
        small.gate.erase("interactions", private[["event_id"]])
    result = audit("public.csv")
    assert result.code == 3
    assert "1 of the 900 rows" in result.err
    assert "417" not in result.err
    assert notes(small.gate) == []


def test_innocent_clash_of_ids_is_passed_with_ids_of_ones_own(audit, small, rows):
    small.store(small.rows(0).assign(event_id=[1, 2, 3]))
    small.gate.scan("interactions", "events", day=small.day(0))
    rows.assign(event_id=rows.index).to_parquet(small.folder / "public.parquet")
    assert "ids of their own, like public-1" in audit().err
    own = "public-" + pd.Series(rows.index).astype(str)
    rows.assign(event_id=own).to_parquet(small.folder / "public.parquet")
    assert audit().code == 0


def test_rows_without_ids_are_refused(audit, small, rows):
    rows.drop(columns="event_id").to_parquet(small.folder / "public.parquet")
    assert audit().code == 3


def test_option_of_another_test_is_bad_input(audit):
    result = audit("public.csv", "--shadow-models", 20)
    assert (result.code, result.err) == (2, "dp-gate: --test membership takes no --shadow-models\n")


def test_proxy_check_and_the_assets_definition_load_no_torch():
    modules = "dp_gate.cli.audit, dp_gate.audit.proxies, dp_gate.dagster.audit"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
