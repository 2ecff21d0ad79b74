#!/usr/bin/env bash
# Checks the Python and the dashboard: the parts that are named, or all three.
#   python      Lints and type-checks the Python. It needs Python 3.11.
#   javascript  Lints and type-checks the dashboard. It needs micromamba.
#   tests       Tests the dashboard in Debian's chromium, and the HTTP API with schemathesis.
# Usage: web/check.sh [PATH-TO-ALLOT [PART...]]
set -euo pipefail
ALLOT=$(realpath -m "${1:-target/debug/allot}")
export ALLOT
parts=("${@:2}")
[ ${#parts[@]} -gt 0 ] || parts=(python javascript tests)
cd "$(dirname "$0")/.."
tools=$PWD/target/web
export CONDA_PREFIX=$tools/tools
PATH=$tools/python/bin:$CONDA_PREFIX/bin:$PATH

install_python_tools() {
  [ -x "$tools/python/bin/pip" ] || python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install -q -r web/requirements.txt
  hash -r
}

check_python() {
  install_python_tools
  ruff format --check web examples tests/fixtures
  ruff check web examples tests/fixtures
  mypy web/*.py examples tests/fixtures/*/*.py
}

# Writes the types of the API, as this binary describes it, for the dashboard to be checked against.
write_api_types() {
  home=$(mktemp -d)
  HOME=$home "$ALLOT" dev --port 0 --servers 1 --agents 0 --dir "$home/c" 2>/dev/null &
  dev=$!
  trap 'kill "$dev" && wait; rm -rf "$home"' EXIT
  until [ -e "$home/c/client.toml" ]; do
    kill -0 "$dev"
    sleep 0.1
  done
  curl --silent --fail --noproxy '*' "$(grep -om1 'http[^"]*' "$home/c/client.toml")/api/v1/openapi.json" |
    python3 web/api_types.py >"$tools/api.d.ts"
}

check_javascript() {
  [ -x "$CONDA_PREFIX/bin/tsc" ] ||
    micromamba create -qy -p "$CONDA_PREFIX" -c conda-forge --override-channels biome=2.4 typescript
  write_api_types
  biome ci --error-on-warnings
  tsc --project web
}

run_tests() {
  install_python_tools
  PYTHONDONTWRITEBYTECODE=1 pytest --quiet web/test_*.py
}

for part in "${parts[@]}"; do
  case $part in
    python) check_python ;;
    javascript) check_javascript ;;
    tests) run_tests ;;
    *) echo "There is no part '$part'. The parts are: python javascript tests" >&2 && exit 2 ;;
  esac
done
