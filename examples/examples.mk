# `make test-examples` runs the examples, and `make test-packaging` installs thunkd as a user would. Both download.
EXAMPLE_TOOLS := build/example-tools

.PHONY: test-examples test-packaging
test-examples: $(VENV)/examples-installed $(EXAMPLE_TOOLS)/done
	PATH="$(CURDIR)/$(EXAMPLE_TOOLS)/bin:$$PATH" $(PYTHON) -m pytest tests/examples

test-packaging: install
	$(PYTHON) -m pip install --quiet --constraint constraints.txt uv
	$(PYTHON) -m pytest --numprocesses 2 tests/packaging

$(VENV)/examples-installed: $(VENV)/installed
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable ".[examples]"
	touch $@

$(EXAMPLE_TOOLS)/done: examples/examples.mk
	rm -rf $(EXAMPLE_TOOLS)
	{ command -v grpcurl && command -v jq; } >/dev/null || { \
		command -v micromamba >/dev/null || { echo "make test-examples needs grpcurl and jq, or micromamba" >&2; exit 1; }; \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$(EXAMPLE_TOOLS)" --channel conda-forge grpcurl jq; }
	mkdir -p $(EXAMPLE_TOOLS)
	touch $@
