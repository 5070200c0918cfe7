#!/usr/bin/env bash
# Sets up .venv, then builds, lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd -P "$(dirname "${BASH_SOURCE[0]}")"
source scripts/setup.sh

step() {
    echo "== $*"
    "$@"
}

WARNINGS_AS_ERRORS=1 install_project ".[dev]"
python -m compileall -q nexamux # the tests start the commands hundreds of times
step bash native/check.sh & # on the core that mypy leaves idle
step ruff check
step ruff format --check
step mypy
wait $!
export OPENBLAS_NUM_THREADS=1 # its spinning threads would take the other test processes' cores
# In their own order, the files that build the same kernels don't run at once.
step pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
