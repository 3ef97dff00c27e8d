#!/usr/bin/env bash
# Installs buildah and runc from conda-forge into .venv/buildah, where the local sandbox looks first. It needs no root
# and no conda. Most distributions' own buildah is too old for here-documents, or is built without them.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

TARGET=$VENV/buildah
[ ! -e "$TARGET/.whole" ] || exit 0
find_uv
[ -x "$VENV/bin/python" ] || create_environment
say "installing buildah into .venv/buildah"
install_from_conda_forge "$TARGET" "buildah >=1.43,<2" runc
touch "$TARGET/.whole"
