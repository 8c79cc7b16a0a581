#!/usr/bin/env bash
# Runs Windows' Python, with torch's Windows build and this checkout, under Wine.
#
#   scripts/wine.sh -m pytest tests/gloo
#
# Needs x86-64 Linux, root (for a network namespace), and wine, ip and micromamba on the PATH.
# The first run installs about 2 GB into WINE_DIR (default .venv-wine). One run at a time.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
home=$(realpath -m "${WINE_DIR:-$root/.venv-wine}")
packages=$home/python/Lib/site-packages

for tool in wine ip micromamba; do
  command -v "$tool" >/dev/null || { echo "scripts/wine.sh needs $tool" >&2; exit 2; }
done

install() {
  python -m pip install --quiet --no-compile --upgrade --target "$packages" \
    --platform win_amd64 --python-version 3.11 --only-binary :all: "$@"
}

if [ ! -e "$home/installed" ]; then
  MAMBA_ROOT_PREFIX=$home/mamba micromamba create --quiet --yes --prefix "$home/python" \
    --platform win-64 --override-channels --channel conda-forge python=3.11
  # Wine ignores letter case, and would confuse lib/ with Lib/.
  rm -rf "$home/mamba" "$home/python/lib" "$home/python/bin"
  # pip resolves dependencies as for Linux, so torch's are listed by hand.
  install --no-deps --constraint "$root/constraints.txt" torch
  install cloudpickle colorama expecttest filelock freezegun fsspec hypothesis jinja2 msgspec \
    networkx numpy platformdirs psutil pytest pytest-cov pytest-randomly pytest-rerunfailures pytest-timeout \
    pytest-xdist rich setuptools sympy syrupy tqdm typing_extensions
  touch "$home/installed"
fi

if [ -z "${IN_NAMESPACE:-}" ]; then
  python -m pip install --quiet --no-deps --upgrade --target "$packages" \
    "$root" "$root/examples/reference_backend"
  # A network of its own, with only loopback.
  IN_NAMESPACE=1 exec unshare --net "$0" "$@"
fi

ip link set lo up
export WINEPREFIX=$home/prefix WINEARCH=win64 WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
# No installers or crash dialogs, and Microsoft's C runtime: Wine 8's lacks what numpy calls.
runtime=ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait
export WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d;$runtime=n,b"
# OpenMP would call a NUMA function that Wine 8 does not have.
export KMP_AFFINITY=disabled
unset DISPLAY PYTHONPATH PYTHONDONTWRITEBYTECODE PYTEST_DEBUG_TEMPROOT GLOO_SOCKET_IFNAME

mkdir -p "$WINEPREFIX"
wineserver --persistent >/dev/null 2>&1
timeout 300 wine wineboot >/dev/null 2>&1
timeout 60 wine winecfg -v win10 >/dev/null 2>&1
# Through a pipe, since Wine cannot hand every kind of descriptor to Python. Stopping this
# prefix's server ends its helpers, which would otherwise hold the pipe open.
{
  status=0
  timeout "${WINE_TIMEOUT:-3600}" wine "$home/python/python.exe" "$@" </dev/null || status=$?
  wineserver --kill
  exit "$status"
} 2>&1 | cat
