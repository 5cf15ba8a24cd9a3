#!/usr/bin/env bash
# Makes FOLDER/pgbouncer. Debian's package is unpacked, since installing it would start a service.
set -euo pipefail
mkdir -p "$1" && cd "$1"

if found=$(command -v pgbouncer); then
  ln -sf "$found" pgbouncer
elif command -v apt-get >/dev/null; then
  # The lists are our own, so this needs no root.
  mkdir -p lists/partial cache
  own=(-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
  apt-get -qq "${own[@]}" update
  { echo pgbouncer; apt-cache "${own[@]}" depends pgbouncer | grep -oE 'lib(event|c-ares|cares)\S*'; } |
    xargs apt-get -qq "${own[@]}" download
  for package in ./*.deb; do dpkg-deb --extract "$package" .; done
  libraries=$(find "$PWD" -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
    "$libraries" "$PWD/usr/sbin/pgbouncer" >pgbouncer
  chmod +x pgbouncer
else
  echo "There is no pgbouncer on the PATH, so the tests that need it will be skipped." >&2
fi
