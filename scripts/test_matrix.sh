#!/usr/bin/env bash
# Builds one wheel from the sdist, and tests it against each runtime, torch and transformers. Arguments name the rows.
#
#   2025.1 2025.3 2026.0 newest   that SYCL runtime, beside .venv's torch and transformers
#   oldest                        torch 2.8, runtime 2025.1, transformers 4.57 and IPEX 2.8
#   latest                        the newest torch, runtime and transformers. It fails if pip is held to older ones.
#   families                      the dry run as Lunar Lake, Panther Lake, Meteor Lake and Max
#   installs                      `pip install .` and `pip install git+file://...`
#
# All by default: about 15 GB in .matrix, since PyPI's torch brings CUDA. QUICK=1 runs fewer tests in a runtime's row.
set -euo pipefail
EXTRAS=test,lint
source "$(dirname "$0")/setup.sh"
root=$PWD work=$PWD/.matrix
[ $# -gt 0 ] || set -- 2025.1 2025.3 2026.0 newest oldest latest families installs

rm -rf "$work/dist" "$work/suite"
mkdir -p "$work/suite"
echo "== building the wheel"
python -m build --outdir "$work/dist" . >"$work/build.log" 2>&1 || { tail -n 40 "$work/build.log"; exit 1; }
wheel=$(echo "$work"/dist/*.whl)
# The tests, away from the checkout's own package.
cp -r tests scripts sycl docs README.md pyproject.toml "$work/suite"

# environment NAME shared|own REQUIREMENTS...: makes $work/NAME. A shared one then falls back on .venv's packages.
environment() {
  local folder=$work/$1 kind=$2 site
  shift 2
  [ -x "$folder/bin/pip" ] || python -m venv "$folder"
  site=$(echo "$folder"/lib/python*/site-packages)
  rm -f "$site/shared.pth"
  [ $# -eq 0 ] || "$folder/bin/pip" install --quiet --upgrade "$@"
  [ "$kind" = own ] || echo "$root"/.venv/lib/python*/site-packages >"$site/shared.pth"
}

# require_newest NAME PACKAGES...: a constraint, or an old Python, holds pip back without a word.
require_newest() {
  local python=$work/$1/bin/python package newest installed
  shift
  for package; do
    newest=$("$python" -m pip index versions --ignore-requires-python "$package" 2>/dev/null | sed -n '1s/.*(\([^+)]*\).*/\1/p')
    installed=$("$python" -c 'import importlib.metadata as m, sys; print(m.version(sys.argv[1]).split("+")[0])' "$package")
    if [ "$installed" != "$newest" ]; then
      echo "expected the newest $package, ${newest:-which the index did not name}, but pip installed $installed" >&2
      exit 1
    fi
  done
}

install() { "$work/$1/bin/pip" install --quiet --force-reinstall --no-deps "$2"; }

# suite NAME PYTEST_ARGUMENTS...
suite() {
  local name=$1
  shift
  install "$name" "$wheel"
  cd "$work/suite"
  "$work/$name/bin/python" -m xpu_ops info | grep -E '^(torch|dpcpp|transformers|intel|cpu)'
  "$work/$name/bin/python" -m pytest --quiet --device cpu --numprocesses "${JOBS:-2}" --dist worksteal "$@"
  cd "$root"
}

runtime() {
  local chosen='not (opcheck or compiles or inductor or exports)'
  [ -z "${QUICK:-}" ] || chosen='(values and own) or bit_pattern or offers_it or oneapi or setvars or prefix or contexts'
  [ -z "${QUICK:-}" ] || chosen+=' or dg2'
  environment "$1" shared "$2" "$3"
  OTHER_ONEAPI=$root/.venv/lib suite "$1" tests/test_{contract,cpu_threads,embedding,runtime,xpu_path}.py \
    tests/dry_run -k "$chosen"
}

lighter=(-m 'not slow and not hub' -k 'not (gpu or eager_formula or llama_in_fp16 or sub_group or work_group_limit)')
tools=(accelerate einops fastapi gguf hypothesis llguidance matplotlib openai peft prompt_toolkit pytest pytest-xdist tqdm uvicorn)
for row; do
  echo "== $row"
  case $row in
    2025.1) runtime "$row" 'dpcpp-cpp-rt==2025.1.*' 'dpctl==0.19.*' ;;
    2025.3) runtime "$row" 'dpcpp-cpp-rt==2025.3.*' 'dpctl==0.21.*' ;;
    2026.0) runtime "$row" 'dpcpp-cpp-rt==2026.0.*' 'dpctl==0.22.*' ;;
    newest) runtime "$row" dpcpp-cpp-rt dpctl ;;
    oldest)
      environment "$row" own 'torch==2.8.*' 'intel-extension-for-pytorch==2.8.*' 'transformers==4.57.*' \
        'dpcpp-cpp-rt==2025.1.*' 'dpctl==0.19.*' "${tools[@]}"
      suite "$row" "${lighter[@]}"
      ;;
    latest)
      environment "$row" own torch transformers dpcpp-cpp-rt dpctl trl "${tools[@]}"
      require_newest "$row" torch transformers
      suite "$row" "${lighter[@]}"
      ;;
    families)
      environment "$row" shared
      suite "$row" tests/dry_run -m slow
      ;;
    installs)
      environment "$row" shared
      for source in "$root" "git+file://$root" "$wheel"; do
        install "$row" "$source"
        (cd / && "$work/$row/bin/python" -c '
import sys, torch, xpu_ops
assert xpu_ops.__file__.startswith(sys.prefix), xpu_ops.__file__
q = torch.tensor([[[[1.0, 0.0]]]])
y, _ = xpu_ops.rope(q, None, *xpu_ops.rope_tables(2, 2), offset=1)
torch.testing.assert_close(y.flatten(), torch.tensor([0.5403023, 0.8414710]))
print("RoPE runs after pip install", sys.argv[1])' "$source")
        (cd "$work/suite" && "$work/$row/bin/python" -m pytest --quiet --device cpu tests/commands -m installed)
      done
      ;;
    *) echo "unknown row: $row" >&2 && exit 2 ;;
  esac
done
echo "The matrix passed: $*"
