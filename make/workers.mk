.PHONY: chaos

# 500 runs on four workers that are killed and frozen, while the database crashes.
chaos: $(DEV) postgres-server
	$(BIN)/python -m benchmarks.chaos
