#!/bin/bash
# Runs `check` and the tests with one version of Python and of torch, in an environment that it then deletes.
# Arguments: Python's version, then requirements such as torch==2.6.0. `make versions` sets PEERS and TESTS.
set -euo pipefail
command -v micromamba >/dev/null || { echo "micromamba is missing." >&2; exit 1; }
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export UV_CACHE_DIR=$folder/cache UV_PYTHON=$folder/env/bin/python PATH=$folder/env/bin:$PATH
unset PYTHONDONTWRITEBYTECODE

micromamba create --quiet --yes --prefix "$folder/env" --channel conda-forge "python=$1" pip uv
shift

# The `dev` extra. uv keeps each pin that it finds in its output file, unless this Python or torch rules it out.
sed -n '/^dev = \[/,/^\]/s/^ *"\(.*\)",$/\1/p' pyproject.toml | grep -v '^fusestep' >"$folder/pinned.txt"
{ sed 's/==.*//' "$folder/pinned.txt"; printf '%s\n' "$@" '.[gpu,demo,chart]'; } |
    uv pip compile --quiet - --output-file "$folder/pinned.txt"
uv pip install --quiet --requirement "$folder/pinned.txt"
uv pip install --quiet --no-deps $PEERS --editable .

python -m fusestep check
eval "python -m pytest -q $TESTS"
