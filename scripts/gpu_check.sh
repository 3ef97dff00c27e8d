#!/usr/bin/env bash
# Proves a GPU node in under 10 minutes, and writes a table: scripts/gpu_check.sh [--output FOLDER]
# It uses .venv, or else a python3 that has torch, transformers and peft. See docs/cluster.md.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$ROOT"
python=$VENV/bin/python
[ -x "$python" ] || python=python3
extra=$ROOT/.tools/gpu-check
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}:$extra

# The small packages that the tests need go into the checkout, and leave that Python as it is.
read -ra missing < <("$python" - << 'END'
from importlib.util import find_spec
names = "aiohttp httpx hypothesis pydantic pytest pytest_asyncio pytest_timeout rich tenacity xdist".split()
print(*("pytest-xdist" if name == "xdist" else name for name in names if not find_spec(name)))
END
)
if [ ${#missing[@]} -gt 0 ]; then
  say "installing ${missing[*]} into .tools"
  if [ "$python" = python3 ]; then
    python3 -m pip install --quiet --target "$extra" -c constraints.txt "${missing[@]}"
  else
    find_uv
    "$UV" pip install --quiet --python "$python" --target "$extra" -c constraints.txt "${missing[@]}"
  fi
fi
exec "$python" -m benchmarks.gpu_check "$@"
