# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

SOURCES := setup.py pyproject.toml $(shell find ecore -name '*.pyx' -o -name '*.pxd' -o -name '*.hpp')
CPP := $(shell find ecore tests bench -name '*.hpp' -o -name '*.cpp')
BUILT := $(VENV)/.built
OLD_GYMNASIUM := $(VENV)/old-gymnasium
CLEANRL := $(VENV)/cleanrl

.PHONY: demo test test-ray test-long sanitize portability lint format bench docs clean

demo: $(VENV)/.demo-group $(BUILT)
	$(BIN)/python examples/mfec_atari.py $(ARGS)

test: $(VENV)/.test-group $(BUILT) $(VENV)/.plugin $(OLD_GYMNASIUM)/0.29.1 $(OLD_GYMNASIUM)/1.0.0 $(CLEANRL)
	ECORE_OLD_GYMNASIUM=$(OLD_GYMNASIUM) ECORE_CLEANRL=$(CURDIR)/$(CLEANRL) OMP_NUM_THREADS=1 \
		$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# Ray contacts outside addresses as it starts, so its tests get a network with only loopback.
test-ray: $(VENV)/.test-group $(BUILT)
	scripts/loopback-only $(BIN)/pytest -m ray $(ARGS)

# Many more Hypothesis examples, and a minute of threads for each kind of memory.
test-long: $(VENV)/.test-group $(BUILT)
	ECORE_LONG_TESTS=1 $(BIN)/pytest -n auto --maxprocesses 4 -k 'Machine or mutated or threads' $(ARGS)

sanitize: $(VENV)/.test-group $(BUILT)
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/sanitize $(ARGS)

# Other compilers, Pythons and machines. ARGS may name parts: headers oldest newest arm macos.
portability:
	scripts/portability $(ARGS)

lint: $(VENV)/.lint-group $(VENV)/.test-group $(BUILT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist .ci/stubtest-allowlist \
		$(subst /,.,$(basename $(filter %.pyx,$(SOURCES))))

format: $(VENV)/.lint-group
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CPP)

bench: $(VENV)/.bench-group $(BUILT) $(VENV)/.plugin
	$(BIN)/python -m bench $(ARGS)

# Any warning fails the build. ARGS=serve shows the site on a local port, where its search works too.
docs: $(VENV)/.docs-group $(BUILT)
	$(BIN)/mkdocs $(or $(ARGS),build) --strict

clean:
	rm -rf $(VENV) build site ecore.egg-info
	find ecore -name '*.so' -delete

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	touch $@

.PRECIOUS: $(VENV)/.%-group
$(VENV)/.%-group: pyproject.toml $(VENV)/.created
	$(PIP) --group $*
	touch $@

$(BUILT): $(SOURCES) $(VENV)/.build-group
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.plugin: examples/hnsw_plugin/pyproject.toml | $(BUILT)
	$(PIP) --editable examples/hnsw_plugin
	touch $@

# Tests run these versions in processes of their own, on the dependencies of the current one.
$(OLD_GYMNASIUM)/%: | $(VENV)/.created
	$(PIP) --no-deps --target $@ gymnasium==$*

# CleanRL pins old versions of Python and of every library, but the tests need only its scripts.
$(CLEANRL): | $(VENV)/.created
	$(PIP) --no-deps --ignore-requires-python --target $@ cleanrl==1.2.0
