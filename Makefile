PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test soak lint brokers

help:
	@echo "make demo     watch Tidegate meet an overload; needs no broker"
	@echo "make test     run the tests; pass pytest options in ARGS"
	@echo "make soak     run the long fault tests"
	@echo "make lint     check style, types and import rules"
	@echo "make brokers  keep Kafka and RabbitMQ running for repeated test runs"

demo: $(VENV)/.installed
	$(BIN)/tidegate demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(ARGS)

soak: $(VENV)/.installed-dev
	$(BIN)/pytest -m soak $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

brokers: $(VENV)/.installed-dev
	@$(BIN)/python -m tests.brokers

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Tidegate needs Python 3.11 or newer, and $(PYTHON) is $$($(PYTHON) --version 2>&1 | grep '^Python' || echo missing)."; \
		echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; \
		exit 1; } >&2
	$(PYTHON) -m venv $(VENV)
