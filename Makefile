PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/installed
	$(BIN)/thinktwice solve "A crate holds 14 pears. 5 are eaten and 8 more are put in. How many are there?"

test: $(VENV)/installed
	$(BIN)/pytest -q

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ruff, from PATH, formats the signatures in the API reference. `--strict` only prints
# a docstring's warnings, so the last line fails on them.
docs: $(VENV)/installed
	mkdir -p build
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict 2>build/docs.log \
		|| { cat build/docs.log; false; }
	! grep -v "No issues found" build/docs.log

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[local,serve,dev]'
	touch $@
