PYTHON ?= python3
BIN := .venv/bin
INSTALLED := pyproject.toml $(wildcard collector/*/*.c collector/*/*/c/* collector/client/cupti/cpp/* handlers/*/*.c)

# The install compiles no bytecode, and the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint observer gpu-check torch-versions bench casebook pairs field soak fuzz vendor-tools \
	release-check pythons outside

demo: .venv/.product
	$(BIN)/collector run -o runs/demo-$$$$ -- $(BIN)/python examples/numpy_job.py && \
	$(BIN)/collector why runs/demo-$$$$ && \
	$(BIN)/collector report runs/demo-$$$$ -o runs/demo.html

# The tests that start a torch job, a browser or a compiler, and the longest of the others.
NEEDS_TOOLS := casebook field frameworks gpu lines memory native report test_package.py test_docs.py promises \
	handlers/test_faults.py handlers/test_true_faults.py handlers/test_fused.py handlers/test_stuck_ranks.py
LONG := soak analysis/reading/test_cluster.py cli/test_many_hosts.py service/transport \
	service/test_operations.py service/test_strain.py analysis/compare store/test_retention.py

check: lint
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix --ignore=tests/,$(NEEDS_TOOLS) $(LONG))

test: .venv/.dev
	$(MAKE) --no-print-directory --jobs 2 lint observer
	$(BIN)/pytest -n 2 --dist worksteal

# Beside the linters, or both of pytest's workers would wait for it.
observer: .venv/.dev
	-COLLECTOR_CACHE=.pytest_cache/observer $(BIN)/python -c \
	'from collector.frameworks.pytorch.operators.build import observer_library; observer_library()'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the machine's own Python and torch, as a GPU's host may have no network. Install collector first.
gpu-check:
	$(PYTHON) -m tests.gpu $(or $(DEVICE),cuda) $(ONLY)

# Each version gets an environment of its own, of several gigabytes.
VERSIONS ?= 2.6.0 2.11.0 2.14.1
torch-versions: $(addprefix torch-,$(VERSIONS))

torch-%: | $(BIN)/python
	$(PYTHON) -m venv .venv/torch-$*
	.venv/torch-$*/bin/python -m pip install --quiet --no-compile --editable . torch==$* \
	duckdb hypothesis pytest pytest-timeout
	.venv/torch-$*/bin/pytest tests/frameworks/pytorch/test_operators.py \
	tests/frameworks/pytorch/test_structure.py tests/frameworks/pytorch/test_kineto_events.py \
	tests/frameworks/pytorch/test_observers.py tests/lines

bench: .venv/.bench .venv/.hta
	$(BIN)/python -m tests.benchmarks $(ONLY)

casebook: .venv/.dev
	$(BIN)/python -m tests.casebook $(ONLY)

pairs: .venv/.dev
	$(BIN)/python -m tests.casebook.pairs $(ONLY)

# In an environment of its own, so that these libraries change nothing for the tests.
field: .venv/.field
	.venv/field/bin/python -m tests.field $(ONLY)

# The vendors' own tools, on real traces and on our exports of them.
vendor-tools: .venv/.product .venv/.hta .venv/.msprof
	.venv/hta/bin/python tests/exporters/vendor_tools.py hta $(BIN)/collector ../shared/data
	.venv/msprof/bin/python tests/exporters/vendor_tools.py msprof $(BIN)/collector ../shared/data

# Of what is committed. Give the oldest and the newest Python that pyproject.toml declares.
PYTHONS ?= python3.11 python3.13
release-check:
	for python in $(PYTHONS); do tests/release_check.sh $$python || exit; done

pythons: | $(BIN)/python
	for python in $(PYTHONS); do \
	env=.venv/$$(basename $$python) && $$python -m venv --clear $$env && \
	$$env/bin/python -m pip install --quiet --prefer-binary --editable . hypothesis pytest pytest-timeout && \
	$$env/bin/pytest tests/promises/test_job_cannot_tell.py -k "not torch" || exit; done

# Other people's tests of threads, processes and pickling must not notice that they are recorded.
outside: .venv/.dev
	$(BIN)/python -m tests.outside $(ONLY)

soak: .venv/.product
	$(BIN)/python -m tests.soak $(or $(ROUNDS),200) $(or $(SEED),0)

fuzz: .venv/.fuzz
	$(BIN)/python -m tests.fuzz $(or $(SECONDS),60)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: $(INSTALLED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/.dev .venv/.bench .venv/.fuzz: .venv/.%: $(INSTALLED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@

.venv/.field: $(INSTALLED) | $(BIN)/python
	$(PYTHON) -m venv .venv/field
	.venv/field/bin/python -m pip install --quiet --no-compile --editable '.[field]'
	touch $@

.venv/.hta: | $(BIN)/python
	$(PYTHON) -m venv .venv/hta
	.venv/hta/bin/python -m pip install --quiet HolisticTraceAnalysis==0.5.0
	touch $@

.venv/.msprof: | $(BIN)/python
	$(PYTHON) -m venv .venv/msprof
	.venv/msprof/bin/python -m pip install --quiet msprof-analyze==26.2.0 openpyxl
	touch $@
