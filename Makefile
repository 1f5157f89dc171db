PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST ?= .venv-oldest
PYTEST = pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-oldest docs

demo: $(VENV)/.installed
	$(BIN)/cambium run --config recipes/demo.toml --out runs/demo --overwrite

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/$(PYTEST)

# The lowest version of every dependency that pyproject.toml admits.
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install uv
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --resolution lowest-direct --editable ".[test]"
	$(OLDEST)/bin/$(PYTEST)

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
