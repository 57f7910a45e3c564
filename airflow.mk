# Airflow has an environment of its own: it holds dp-accounting and NumPy to older versions.
AIRFLOW_VENV := .venv-airflow
AIRFLOW_BIN := $(AIRFLOW_VENV)/bin
# Files are named one by one, so that without Airflow or a service they fail and are not skipped.
AIRFLOW_PYTEST := DP_GATE_REQUIRE_SERVICES=1 $(AIRFLOW_BIN)/pytest -q -p no:cacheprovider
AIRFLOW_EXAMPLES := tests/airflow/test_airflow_example.py tests/starters/test_new_airflow.py

.PHONY: airflow-demo airflow-ui airflow-test airflow-test-provider airflow-test-examples

airflow-demo: $(AIRFLOW_VENV)/.airflow-example  ## Run the example DAG on a throwaway Airflow
	$(AIRFLOW_BIN)/python -m example_pipeline.airflow_demo

airflow-ui: $(AIRFLOW_VENV)/.airflow-example  ## Open Airflow's UI on that demo's history
	$(AIRFLOW_BIN)/python -m example_pipeline.airflow_demo ui

# One test shares a budget with Dagster, which it runs from the main environment.
airflow-test: $(AIRFLOW_VENV)/.airflow-dev $(VENV)/.dev  ## Test the provider on real Airflow
	$(MAKE) -j 2 --output-sync airflow-test-provider airflow-test-examples

airflow-test-provider:
	$(AIRFLOW_PYTEST) $(filter-out $(AIRFLOW_EXAMPLES),$(wildcard tests/airflow/test_*.py))

airflow-test-examples:
	$(AIRFLOW_BIN)/mypy --cache-dir $(AIRFLOW_VENV)/.mypy_cache --follow-imports silent \
		dp_gate/airflow/*.py example_pipeline/airflow_*.py
	$(AIRFLOW_PYTEST) $(AIRFLOW_EXAMPLES)

$(AIRFLOW_VENV)/.airflow-example $(AIRFLOW_VENV)/.airflow-dev: $(AIRFLOW_VENV)/.%: pyproject.toml
	test -x $(AIRFLOW_BIN)/python || $(PYTHON) -m venv $(AIRFLOW_VENV)
	$(AIRFLOW_BIN)/python -m pip install -q $(TORCH)
	$(AIRFLOW_BIN)/python -m pip install -q -e ".[$*]"
	touch $@
