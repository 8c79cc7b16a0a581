#!/usr/bin/env bash
# Installs a third-party backend into an environment of its own, and checks it with its
# description in examples/third_party.
#
#   scripts/third_party.sh commux|torchft [arguments for the check]
#
# With COMMAND=fuzz it searches instead.
# Needs Linux, and micromamba for commux. Environments go into ENVIRONMENTS (default .venv-others).
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
name=${1:-}
prefix=$(realpath -m "${ENVIRONMENTS:-$root/.venv-others}/$name")

install() { "$prefix/bin/python" -m pip install --quiet "$@"; }

case $name in
commux)
  # It is built against torch 2.10, whose CPU build is on conda-forge.
  [ -e "$prefix" ] || micromamba create --quiet --yes --prefix "$prefix" \
    --override-channels --channel conda-forge python=3.11 "pytorch=2.10.0=cpu*" pip
  install --no-deps commux==0.2.1
  ;;
torchft)
  [ -e "$prefix" ] || python -m venv "$prefix"
  install --constraint "$root/constraints.txt" torch \
    opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0
  install --no-deps torchft==0.2.0
  ;;
*)
  echo "usage: $0 commux|torchft [arguments for the check]" >&2
  exit 2
  ;;
esac
install --editable "$root"

PYTHONPATH=$root/examples/third_party timeout 3600 \
  "$prefix/bin/c10d-test" "${COMMAND:-check}" "${name}_backend:${name^^}" "${@:2}"
