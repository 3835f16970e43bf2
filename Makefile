# Each target makes its own virtual environment. Choose the interpreter with `make test PYTHON=python3.13`.
PYTHON ?= python3
VERSION := $(shell "$(PYTHON)" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
EXAMPLES := .venv-examples-$(VERSION)
DEV := .venv-dev-$(VERSION)
BENCH := .venv-bench-$(VERSION)
PYTEST := $(DEV)/bin/python -m pytest --numprocesses 2

.PHONY: demo test test-slow lint bench clean

demo: $(EXAMPLES)/installed
	$(EXAMPLES)/bin/python examples/demo.py

test: $(DEV)/installed
	$(PYTEST) --dist loadfile -m "not slow" $(PYTEST_ARGS)

test-slow: $(DEV)/installed
	$(PYTEST) --dist loadfile -m slow $(PYTEST_ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports
	$(DEV)/bin/python -m pytest --quiet tests/test_layout.py

bench: $(BENCH)/installed
	$(BENCH)/bin/python benchmarks/all.py $(BENCH_ARGS)

clean:
	rm -rf .venv-examples-* .venv-dev-* .venv-bench-* dist out

.PRECIOUS: .venv-%-$(VERSION)/installed
.venv-%-$(VERSION)/installed: pyproject.toml
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "ts_ppl needs Python 3.11 or newer. Name one with: make $(MAKECMDGOALS) PYTHON=python3.11"; exit 1; }
	"$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
