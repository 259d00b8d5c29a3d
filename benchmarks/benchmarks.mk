# `make bench` prints every ratio of docs/performance.md that a machine with no GPU can measure. XLA:GPU, the baseline
# for compile time and scratch, is 4 GB and gets an environment of its own.
XLA_ENV := build/xla
XLA_PYTHON ?= python3
COMPARE := $(PYTHON) benchmarks/compare.py

.PHONY: bench
bench: install $(XLA_ENV)/ready
	$(XLA_ENV)/bin/python benchmarks/xla_baseline.py > build/xla.tsv
	-$(COMPARE) compile --goal compile_ratio=2,1 --goal scratch_ratio=2,0.8 < build/xla.tsv
	-$(COMPARE) run --goal run_ratio=2,0.8
	-$(PYTHON) benchmarks/rpc.py
	$(PYTHON) benchmarks/scaling.py
	$(PYTHON) benchmarks/features.py

$(XLA_ENV)/ready:
	$(XLA_PYTHON) -m venv $(XLA_ENV)
	$(XLA_ENV)/bin/python -m pip install --quiet "jax[cuda13]"
	touch $@
