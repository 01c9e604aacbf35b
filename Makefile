# Each target sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.13, and
# pass arguments on with ARGS, as in: make test ARGS="tests/storage -x"

VENV_PYTHON := .venv/bin/python
# The tests mostly wait, so more workers than cores pay off.
WORKERS ?= 4
# The tests and the demo start many processes. Let them share the compiled library.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow test-lowest lint format reference docs bench bench-peers soak chaos base dev

help:
	@echo "make demo         a supervised workflow that survives kill -9"
	@echo "make test         the test suite"
	@echo "make test-slow    the tests that take too long for that"
	@echo "make test-lowest  the demo and the test suite, on the oldest dependencies that are allowed"
	@echo "make lint         ruff, mypy --strict and the structure of the library"
	@echo "make format       format the code, and mend what ruff can"
	@echo "make reference    write docs/api.md and the diagrams, and record new public names"
	@echo "make docs         the manual as a site, in build/site; fails on a broken link"
	@echo "make bench        the benchmarks"
	@echo "make bench-peers  the benchmarks, beside other libraries"
	@echo "make soak         a long run under simulated faults"
	@echo "make chaos        every feature on three real workers, under kills and outages"

demo: base
	.venv/bin/regrow demo $(ARGS)

test: dev
	$(VENV_PYTHON) -m pytest -n $(WORKERS) --dist worksteal -ra -m "not slow" $(ARGS)

test-slow: dev
	$(VENV_PYTHON) -m pytest -n $(WORKERS) --dist worksteal -ra -m slow $(ARGS)

test-lowest: dev
	$(VENV_PYTHON) -m venv --clear .venv-lowest
	$(VENV_PYTHON) .ci/lowest.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint .venv-lowest/constraints.txt --editable ".[dev]"
	.venv-lowest/bin/regrow demo
	.venv-lowest/bin/python -m pytest -n $(WORKERS) --dist worksteal -ra -m "not slow" $(ARGS)
	@# regrow does not depend on pydantic, and stores the models of older ones than other tests need.
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check \
		--no-warn-conflicts pydantic==2.10.0
	.venv-lowest/bin/python -m pytest tests/storage/codec/test_models.py tests/storage/codec/test_forms.py

lint: dev
	$(VENV_PYTHON) -m ruff check
	$(VENV_PYTHON) -m ruff format --check
	$(VENV_PYTHON) -m mypy --strict
	$(VENV_PYTHON) .ci/layers.py

format: dev
	$(VENV_PYTHON) -m ruff check --fix-only
	$(VENV_PYTHON) -m ruff format

reference: dev
	$(VENV_PYTHON) -m docs.reference
	$(VENV_PYTHON) -m docs.diagrams
	$(VENV_PYTHON) -m tests.release.surface

# From nothing each time, since Sphinx does not check the links of a page that has not changed.
docs: dev
	rm -rf build/site build/doctrees
	$(VENV_PYTHON) -m sphinx --quiet --fail-on-warning --nitpicky --conf-dir docs \
		--doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

bench: dev
	$(VENV_PYTHON) -m benchmarks $(ARGS)

bench-peers: dev
	$(VENV_PYTHON) -m benchmarks --peers $(ARGS)

soak: dev
	$(VENV_PYTHON) -m tests.simulation.soak $(ARGS)

chaos: dev
	$(VENV_PYTHON) -m tests.chaos $(ARGS)

base dev:
	@PYTHON="$(PYTHON)" sh .ci/setup $@
