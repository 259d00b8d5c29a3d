VENV := .venv
PYTHON := $(VENV)/bin/python
SLOW_TESTS := tests/deploy tests/examples tests/packaging tests/suites

.PHONY: install demo test test-suites lint
install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt .python-version
	python$(file <.python-version) -m venv --clear $(VENV)
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(PYTHON) examples/demo.py

test: install
	$(PYTHON) -m pytest --numprocesses 2 --dist loadfile $(addprefix --ignore ,$(SLOW_TESTS))

test-suites: install
	$(PYTHON) -m pytest --numprocesses 2 tests/suites

lint: install
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports

include benchmarks/benchmarks.mk
include deploy/deploy.mk
include examples/examples.mk
include proto/proto.mk
include tests/gpu_check/gpu-check.mk
include tests/fuzz/fuzz.mk
