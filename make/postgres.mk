.PHONY: test-postgres postgres-server

# The tests start a server of their own on loopback, in a temporary folder.
test-postgres: $(DEV) postgres-server .cache/pgbouncer/pgbouncer
	$(BIN)/pytest -q -m postgres

.cache/pgbouncer/pgbouncer:
	scripts/unpack_pgbouncer.sh $(@D)

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

postgres-server:
	@if command -v initdb >/dev/null || test -x .cache/postgres/bin/initdb \
		|| ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1; then :; \
	elif command -v apt-get >/dev/null; then \
		$(AS_ROOT) apt-get update -qq && $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq -y --no-install-recommends postgresql; \
	elif command -v micromamba >/dev/null; then \
		micromamba create -q -y -p $(CURDIR)/.cache/postgres -c conda-forge postgresql; \
	else \
		echo "Install PostgreSQL, and put its initdb on the PATH." >&2; exit 1; \
	fi
