# The package as users install it, and on the far ends of what it declares.
OLDEST := .cache/oldest
NEWEST := .cache/newest
NEWEST_PYTHON := $(CURDIR)/.cache/python3.13

.PHONY: test-install test-versions test-newest constraints

test-install: $(DEV)
	$(BIN)/pytest -q -m install

# `make test` has Python 3.11 and recent dependencies. This has 3.13 and the oldest.
test-versions: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -n auto
	$(OLDEST)/bin/pytest -q -n auto --dist worksteal -m slow

# Any release upstream can fail this, so .ci/run leaves it out.
test-newest:
	$(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --editable '.[dev]'
	$(NEWEST)/bin/pytest -q -n auto

# Where Pythons get different versions of a package the lowest is listed first, and serves them all.
RESOLVE = $(BIN)/uv pip compile pyproject.toml --group build --quiet --universal \
	--python-version 3.11 --fork-strategy fewest --no-header --no-annotate
NAMES_AND_VERSIONS = awk -F '[= ]' '!seen[$$1]++ { print $$1 "==" $$3 }'

constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	mkdir -p .cache
	$(RESOLVE) --extra dev --group model > .cache/pinned.txt
	$(RESOLVE) --extra dev --resolution lowest-direct > .cache/oldest.txt
	$(RESOLVE) --extra openai --extra anthropic --group frameworks > .cache/frameworks.txt
	$(NAMES_AND_VERSIONS) .cache/frameworks.txt > constraints/frameworks.txt
	$(NAMES_AND_VERSIONS) .cache/pinned.txt > $(PINNED)
	$(NAMES_AND_VERSIONS) .cache/oldest.txt > constraints/oldest.txt

$(OLDEST)/.installed: pyproject.toml constraints/oldest.txt $(NEWEST_PYTHON)
	$(NEWEST_PYTHON) -m venv --clear $(OLDEST)
	$(call pinned_to,constraints/oldest.txt) $(OLDEST)/bin/python -m pip install --quiet \
		--editable '.[dev]'
	touch $@

$(NEWEST_PYTHON):
	@mkdir -p $(@D)
	@found=$$(PYENV_VERSION=3.13 python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null); \
	if [ -n "$$found" ]; then \
		ln -sf "$$found" $@; \
	elif command -v micromamba >/dev/null; then \
		micromamba create -q -y -p $@-env -c conda-forge python=3.13 && ln -sf $@-env/bin/python $@; \
	else \
		echo "Put python3.13, or micromamba, on the PATH." >&2; exit 1; \
	fi
