# Sourced by quickstart.sh and build_and_test.sh, from the root of the checkout.
# shellcheck shell=bash

fail() {
    echo "$*" >&2
    exit 1
}

# Prints $PYTHON, or else the first Python on the PATH, if it is new enough.
find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    fail "Python 3.11 or newer is missing. Install it (Debian 12, Ubuntu 24.04: sudo apt install python3)," \
        "or set PYTHON to its path."
}

# Names everything that is missing at once, so that one install is enough.
check_system() {
    local python=$1 version headers missing=() apt=() dnf=()
    version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
        missing+=("Python's venv module") apt+=("python$version-venv") dnf+=(python3-pip)
    fi
    if [[ ! -f $headers/Python.h ]]; then
        missing+=("Python's headers") apt+=("python$version-dev") dnf+=(python3-devel)
    fi
    # shellcheck disable=SC2086  # CC may carry arguments
    if ! echo '#include <stdlib.h>' | ${CC:-cc} -fsyntax-only -x c - 2>/dev/null; then
        missing+=("a C compiler") apt+=(build-essential) dnf+=(gcc)
    fi
    if ((${#missing[@]})); then
        printf 'This machine lacks %s.\n' "${missing[@]}" >&2
        echo "  Debian, Ubuntu: sudo apt install ${apt[*]}" >&2
        fail "  Fedora:         sudo dnf install ${dnf[*]}"
    fi
}

# Installs the checkout into .venv, editable, and puts its commands on the PATH. Takes "." or ".[dev]".
install_project() {
    local python inputs
    python=$(find_python)
    check_system "$python"
    # A .venv stops working if its making was interrupted, or if the checkout has moved.
    if ! .venv/bin/pip --version 2>/dev/null | grep -qF "$(pwd -P)/.venv/"; then
        "$python" -m venv --clear .venv
    fi
    PATH=$PWD/.venv/bin:$PATH
    # pip compiles the kernels afresh each time, so it is called only if something it reads has changed.
    inputs="$1 $(find pyproject.toml setup.py native -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum)"
    if ! grep -qsxF "$inputs" .venv/installed || ! python -c 'import nexamux._native' 2>/dev/null; then
        echo "Installing NexaMux into .venv and compiling its kernels; this takes a minute or two..."
        rm -f .venv/installed
        python -m pip install --quiet --disable-pip-version-check --editable "$1"
        echo "$inputs" >.venv/installed
    fi
}
