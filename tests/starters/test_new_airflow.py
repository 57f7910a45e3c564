"""The Airflow starter runs as it is."""

import pytest

from dp_gate import Gate, load_model
from dp_gate.days import shift, today


@pytest.mark.integration
def test_the_airflow_starter_publishes_a_model_that_has_learned(follow_starter):
    yesterday = shift(today(), -1)
    folder = follow_starter("airflow")

    model = load_model(folder / "models/churn")
    assert Gate.open(folder).verify_model(model.path).day >= yesterday
    minutes, tickets = model.weights()["weight"][0]
    assert minutes < 0 < tickets
