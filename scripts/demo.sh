#!/usr/bin/env bash
# Streams text from a patched SmolLM2 on the best device present. Arguments go to `xpu-ops generate`.
set -euo pipefail
EXTRAS=hf
source "$(dirname "$0")/setup.sh"

[ $# -gt 0 ] || set -- "Explain in two sentences why the sky is blue."
xpu-ops generate --model HuggingFaceTB/SmolLM2-135M-Instruct "$@"
