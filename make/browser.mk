.PHONY: test-browser chromium

# Playwright drives the system's Chromium, so it downloads no browser of its own.
test-browser: $(DEV) chromium
	$(BIN)/pytest -q -m browser

chromium:
	@if test -n "$$CHROMIUM" || command -v chromium >/dev/null \
		|| command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null; then :; \
	elif command -v apt-get >/dev/null; then \
		$(AS_ROOT) apt-get update -qq && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq -y --no-install-recommends chromium fonts-liberation; \
	else \
		echo "Install Chromium, and put it on the PATH or in CHROMIUM." >&2; exit 1; \
	fi
