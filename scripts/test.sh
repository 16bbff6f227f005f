#!/usr/bin/env bash
# Sets up .venv, then runs the linters, the Intel audit and the tests. Arguments go to pytest.
set -euo pipefail
EXTRAS=test,lint
source "$(dirname "$0")/setup.sh"

ruff check .
ruff format --check .
mypy
clang-format --dry-run --Werror sycl/*/*.?pp tests/*.cpp

mkdir -p build
python scripts/audit_intel.py >build/audit.txt || { grep -v ' instructions, ' build/audit.txt; exit 1; }
grep -v ' instructions, ' build/audit.txt

pytest --quiet --numprocesses "${JOBS:-2}" --dist loadfile "$@"
