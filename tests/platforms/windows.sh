#!/bin/bash
# Runs `check` and `run` on Windows under Wine, and compares its bits with this machine's.
set -euo pipefail
name=windows
TORCH=${TORCH:-2.13.0}
source tests/platforms/common.sh
require wine "Debian's wine and wine64"
require micromamba "it from conda-forge"

if [ ! -f "$folder/python/python.exe" ]; then
    micromamba create --quiet --yes --root-prefix "$folder/conda" --prefix "$folder/python" \
        --platform win-64 --channel conda-forge python=3.11
fi
install_packages --platform win_amd64

export WINEPREFIX=$folder/wine WINEDEBUG=-all
export WINEDLLOVERRIDES=ucrtbase=n,b # Microsoft's C library, which comes with Python, in place of Wine's
WINEDLLOVERRIDES+=';wmic.exe=d' # py-cpuinfo runs it, and Wine's may leave a child that holds the pipe open
export KMP_AFFINITY=disabled # torch's OpenMP library asks for a processor map that Wine lacks
trap 'wineserver --wait' EXIT

other_python() { # Python cannot start under Wine with a file as a standard stream, so all three are pipes.
    true | PYTHONPATH="Z:$PWD/src;Z:$folder/torch-$TORCH;Z:$folder/llvmlite-$LLVMLITE" \
        wine "$folder/python/python.exe" "$@" 2>&1 | cat
}
check_and_compare
other_python -m fusestep run --state-format int8 tests/platforms/plain_torch.py
