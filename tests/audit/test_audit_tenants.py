from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from dp_gate.audit import audit_cohort, find_proxies
from dp_gate.errors import InputError, PrivateRowsError


def everyone_churns(rows):
    return rows.assign(y=1)


@pytest.fixture
def run(rows, recipe):
    usual = {"recipe": recipe, "rows": rows, "rows_are": "synthetic", "tenant_column": "tenant"}
    return partial(audit_cohort, model="ranker", **usual, shadow_models=20, seed=0)


def test_per_record_privacy_does_not_hide_a_tenants_fact(small, run, notes, incidents):
    gate = small.init(model={"steps": 20}, dataset={"forbidden_features": ["tenant"]})
    result = run(gate, tenant="bolt", change=everyone_churns)
    assert result.advantage.point == 1
    assert result.advantage.low == pytest.approx(2 * 0.025 ** (1 / 10) - 1)
    assert "give away whether everyone_churns holds for one tenant" in result.summary
    assert "vacuous" in result.summary
    assert notes(gate, "cohort_audit")[0]["leaks"]
    assert (incidents(gate), small.status().releases) == ([], 0)


def test_tenant_as_the_unit_hides_what_the_control_finds(small, run, recipe):
    unit = {"columns": ["tenant"], "renewal": "period", "period": "year", "max_rows": 50}
    gate = small.init(
        dataset={"unit": unit | {"units_per_window": 3}},
        model={"sample_rate": 1.0, "steps": 3, "noise_multiplier": 25.0},
    )

    def from_zero(grant):
        module = nn.Linear(2, 2)
        nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)
        return recipe(grant, module=module, optimizer=partial(torch.optim.SGD, lr=0.01))

    result = run(gate, recipe=from_zero, change=everyone_churns)
    assert result.informative
    assert not result.leaks
    assert result.tenant_units == 1
    # Two units differ, and one has the advantage 2Φ(μ/2) − 1 at μ = √3 / 25.
    assert result.proven_advantage == pytest.approx(2 * 0.027634, rel=1e-3)


def test_tenant_that_is_like_all_others_gives_an_uninformative_test(small, run):
    result = run(small.init(model={"steps": 2}))
    assert not result.informative
    assert "uninformative: it did not learn whether one tenant is in" in result.summary


def test_cohort_test_refuses_private_rows_and_unknown_tenants(small, run):
    gate = small.init()
    with pytest.raises(PrivateRowsError):
        run(gate, rows_are="private")
    with pytest.raises(InputError, match="0 of the 900 rows have that tenant"):
        run(gate, tenant="nobody")


@pytest.fixture
def tenants():
    random, count = np.random.default_rng(0), 4000
    tenant = random.choice(5, count, p=[0.4, 0.3, 0.14, 0.14, 0.02])
    key = random.integers(5, size=count)
    return pd.DataFrame(
        {
            "event_id": random.permutation(count),
            "tenant": np.array(list("abcde"))[tenant],
            "region": tenant,
            "server": tenant * 10 + random.integers(10, size=count),
            "price": tenant * 7 + random.normal(size=count),
            "currency": np.where(tenant == 4, "NOK", random.choice(["EUR", None], count)),
            "key": key,
            "lock": (key + tenant) % 5,
            "noise": random.normal(size=count),
        }
    )


def test_proxies_are_found_by_value_by_size_for_one_tenant_and_in_pairs(project, tenants):
    policy = project.edit(dataset={"forbidden_features": ["tenant", "region"]}).gate.policy
    found = find_proxies(policy, "ranker", rows=tenants)
    assert {frozenset(columns) for columns in found.stand_ins} == {
        frozenset(columns) for columns in [["server"], ["price"], ["currency"], ["key", "lock"]]
    }
    by_name = {proxy.columns: proxy for proxy in found.found}
    assert by_name["server",].explained == 1
    assert by_name["currency",].explained == pytest.approx(0.02 / 0.6, abs=0.04)
    assert by_name["event_id",].explained < 0.02


def test_proxy_check_reads_the_source_says_who_it_is_for_and_writes_nothing(project, tenants):
    gate = project.init(dataset={"forbidden_features": ["tenant"]})
    project.store(tenants)
    head, files = gate.head(), sorted(project.folder.rglob("*"))
    result = project.cli("audit", "ranker", "--test", "proxies")
    assert result.code == 0
    assert "for your terminal only" in result.out
    assert any("price" in line and "stands in" in line for line in result.out.splitlines())
    assert "NOK" not in result.out
    assert (
        "terminal only" in project.cli("audit", "ranker", "--test=proxies", "--json").json["notice"]
    )
    assert (gate.head(), sorted(project.folder.rglob("*"))) == (head, files)


def test_proxy_check_needs_to_know_the_tenant(project):
    result = project.cli("audit", "ranker", "--test", "proxies")
    assert result.code == 2
    assert "--tenant-column" in result.err


def test_id_with_few_rows_each_stands_in_although_the_table_is_large(project):
    random = np.random.default_rng(0)
    user = random.integers(300_000, size=900_000)
    rows = pd.DataFrame({"tenant": user % 20, "user": random.permutation(300_000)[user]})
    found = find_proxies(project.gate.policy, "ranker", rows=rows, tenant_column="tenant")
    assert found.stand_ins == [("user",)]


def test_proxy_check_reads_a_source_with_lists_and_shows_no_correlation_above_1(project, tenants):
    policy = project.init(dataset={"forbidden_features": ["tenant"]}).policy
    project.store(tenants.assign(tags=[[region, 9] for region in tenants["region"]]))
    found = find_proxies(policy, "ranker")
    assert ("tags",) in found.stand_ins
    assert max(proxy.singled_out for proxy in found.found) <= 1


def test_shadows_of_a_per_segment_model_train_on_the_tenants_segment_alone(small, run):
    segments = {"column": "tenant", "values": ["acme", "bolt", "cora"]}
    gate = small.init(dataset={"segments": segments}, model={"per_segment": True, "steps": 2})
    result = run(gate, change=everyone_churns)
    assert result.units == result.tenant_units == 270
    with pytest.raises(InputError, match="Give --change"):
        run(gate)
