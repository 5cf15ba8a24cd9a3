# The package as users install it, and on the far ends of what it declares.
OLDEST := .cache/oldest
NEWEST_PYTHON := $(CURDIR)/.cache/python3.13

.PHONY: test-install test-versions

test-install: $(DEV)
	$(BIN)/pytest -q -m install

# `make test` has Python 3.11 and the newest dependencies. This has 3.13 and the oldest.
test-versions: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -n auto

$(OLDEST)/.installed: pyproject.toml $(NEWEST_PYTHON) | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(NEWEST_PYTHON) -m venv --clear $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python --resolution lowest-direct \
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
