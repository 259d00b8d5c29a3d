.PHONY: fuzz
FIRST_SEED ?= 0

fuzz: install
	$(PYTHON) -m tests.fuzz host 20000 --first $(FIRST_SEED)
	$(PYTHON) -m tests.fuzz sim 2000 --first $(FIRST_SEED)
