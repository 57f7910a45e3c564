PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Pinned here and not in pyproject.toml, so that set-up is repeatable and users keep their choice.
TORCH := torch==2.13.0

export DAGSTER_DISABLE_TELEMETRY := 1
# The models here are tiny, and on busy cores a second torch thread only waits for the first.
export OMP_NUM_THREADS := 1

.PHONY: demo ui test integration lint package

demo: $(VENV)/.example  ## Replay six weeks of a gated daily retrain through Dagster
	$(BIN)/python -m example_pipeline.demo

ui: $(VENV)/.example  ## Open the Dagster UI on the demo's history
	$(BIN)/python -m example_pipeline.ui

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not integration"

integration: $(VENV)/.dev  ## The slow tests: a browser, a Dagster daemon, the whole demo
	$(BIN)/pytest -q -m integration

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:  ## Install the wheel outside the checkout, and follow the tutorial there
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/package

$(VENV)/.example $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

include airflow.mk
