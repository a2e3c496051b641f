#!/usr/bin/env bash
# Usage: bash FOLDER/unpack.sh TARGET
# launch/pack.sh puts a copy of this beside the parts. It makes TARGET a copy of the project whose .venv is ready.
#   MEGAFLOW_PYTHON=PYTHON    the Python 3.12 to use, which has the packages that the pack leaves to this machine
set -euo pipefail

refuse() {
  echo "$1" >&2
  exit 2
}

[ $# = 1 ] || refuse "Usage: bash $0 TARGET"
target=$(realpath -m -- "$1")
[ -z "$(ls -A "$target" 2>/dev/null)" ] || refuse "$target is not empty."
cd "$(dirname "$0")"
[ -f SHA256SUMS ] || refuse "There is no SHA256SUMS in $PWD. Run the copy of this script that launch/pack.sh wrote."
sha256sum --check --quiet SHA256SUMS || refuse "Copy those parts again."
mapfile -t parts < <(cut -d ' ' -f 3 SHA256SUMS)

case $(od -A n -N 2 -t x1 "${parts[0]}") in
  *"28 b5") decompress=(zstd -d) ;;
  *"1f 8b") decompress=(gzip -d) ;;
  *) decompress=(cat) ;;
esac
command -v "${decompress[0]}" >/dev/null || refuse "There is no ${decompress[0]} here. Pack with another --compression."
mkdir -p "$target"
cat "${parts[@]}" | "${decompress[@]}" | tar -x --no-same-owner -C "$target"
cd - >/dev/null # MEGAFLOW_PYTHON may be a relative path
bash -e "$target/launch/environment.sh"
echo "Ready. Next: $target/launch/gpu.sh, or source $target/.venv/bin/activate"
