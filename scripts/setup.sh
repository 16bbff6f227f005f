# Sourced by the other scripts. Moves to the checkout, and makes .venv with xpu_ops and the extras named in $EXTRAS.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

has_intel_gpu() { grep -qs 0x8086 /sys/class/drm/renderD*/device/vendor; }

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"

if ! python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
  echo "Installing torch into .venv"
  if has_intel_gpu; then
    pip install --quiet torch --index-url https://download.pytorch.org/whl/xpu
  else
    pip install --quiet torch==2.13.0
  fi
fi

# Only when something that the install depends on has changed since it last served these extras.
stamp=".venv/installed-$EXTRAS"
state=$(cat pyproject.toml setup.py scripts/builder/*.py sycl/*/* | cksum)
if [ ! -d xpu_ops/_native ] || [ "$(cat .venv/built 2>/dev/null)" != "$state" ] || [ "$(cat "$stamp" 2>/dev/null)" != "$state" ]; then
  echo "Building and installing xpu_ops into .venv. The first time takes a few minutes."
  # pip shows a build's messages, such as what it fetches, only when it is verbose.
  if ! pip install --verbose --editable ".[$EXTRAS]" 2>&1 | tee .venv/install.log | { grep --line-buffered 'xpu_ops: ' || true; }; then
    tail -n 40 .venv/install.log >&2
    exit 1
  fi
  echo "$state" | tee .venv/built >"$stamp"
fi
