.PHONY: reference

reference: $(DEV)
	$(BIN)/python -m scripts.reference
