.PHONY: schema
schema: $(DEV)
	$(BIN)/noetic-otel workflow schema > schemas/workflow.schema.json
