# Comparisons with other runtimes, and the measurements of scale. See docs/reference/performance.md.
PEERS := .cache/bench/venv
TEMPORAL := .cache/temporal
PHOENIX := .cache/phoenix

.PHONY: bench bench-runtime bench-index
.PHONY: bench-replayer bench-scale bench-sleeping bench-streams bench-viewer

bench: bench-runtime bench-index

# ROWS chooses rows and passes options, as in `make bench-runtime ROWS="chain resume --rounds 9"`.
bench-runtime: $(DEV) $(PEERS)/.installed postgres-server
	$(BIN)/python -m benchmarks.compare $(ROWS)

# SIZES passes options, as in `make bench-index SIZES="--embedded 500000 --phoenix 0"`.
bench-index: $(DEV) $(PHOENIX)/.installed postgres-server
	$(BIN)/python -m benchmarks.index $(PHOENIX)/bin/python $(SIZES)

bench-replayer: $(TEMPORAL)/.installed $(TEMPORAL)-cli/bin/temporal
	$(TEMPORAL)/bin/python -m benchmarks.replayer $(TEMPORAL)-cli/bin/temporal

bench-scale: $(DEV) postgres-server
	$(BIN)/python benchmarks/rehearsal.py
	$(BIN)/python benchmarks/schedule.py
	$(BIN)/python benchmarks/agent_growth.py
	$(BIN)/python benchmarks/archive.py
	$(BIN)/python benchmarks/spawn.py
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.comparison

bench-sleeping: $(DEV) $(PEERS)/.installed postgres-server
	$(BIN)/python -m benchmarks.sleeping noetic-otel sqlite
	$(BIN)/python -m benchmarks.sleeping noetic-otel postgres
	$(PEERS)/bin/python -m benchmarks.sleeping dbos sqlite

bench-streams: $(DEV) $(PEERS)/.installed postgres-server
	$(BIN)/python -m benchmarks.streaming $(PEERS)/bin/python

bench-viewer: $(DEV) chromium
	$(BIN)/python -m benchmarks.viewer

$(PEERS)/.installed: benchmarks/compare/requirements.txt | $(BIN)/python
	$(BIN)/python -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

# This release of Phoenix cannot be imported with OpenTelemetry 1.46.
$(PHOENIX)/.installed:
	$(PYTHON) -m venv $(PHOENIX)
	$(PHOENIX)/bin/python -m pip install --quiet 'arize-phoenix[pg]==20.26.1' \
		opentelemetry-sdk==1.45.0 opentelemetry-exporter-otlp==1.45.0
	touch $@

$(TEMPORAL)/.installed:
	$(PYTHON) -m venv $(TEMPORAL)
	$(TEMPORAL)/bin/python -m pip install --quiet temporalio==1.38.0
	touch $@

$(TEMPORAL)-cli/bin/temporal:
	micromamba create -q -y -p $(CURDIR)/$(TEMPORAL)-cli -c conda-forge temporalio-cli=1.7.0
