# shellcheck shell=bash
# Sourced by the other scripts. Builds .venv from requirements.lock if it is missing or out of date, and puts it on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

# Each candidate is run, because a pyenv shim for a version that is not active exists but fails.
find_python() {
  local candidate
  for candidate in "${MEGAFLOW_PYTHON:-}" python3.12 python3 python \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python /usr/bin/python3.12 /usr/local/bin/python3.12; do
    if "$candidate" -c 'import sys; assert sys.version_info[:2] == (3, 12); print(sys.executable)' 2>/dev/null; then
      return
    fi
  done
  return 1
}

find_uv() {
  local own=$root/.venv-uv
  if command -v uv >/dev/null && uv --version >/dev/null 2>&1; then
    command -v uv
    return
  fi
  if [ ! -x "$own/bin/uv" ]; then
    "$(find_python || echo python3)" -m venv "$own" >&2 && "$own/bin/pip" install --quiet uv >&2 || return 1
  fi
  echo "$own/bin/uv"
}

fingerprint() {
  { echo "$root"; cat "$root/requirements.lock" "$root/pyproject.toml" "$root/setup.py"; } | cksum
}

is_set_up() {
  [ "$(cat "$venv/.installed" 2>/dev/null)" = "$(fingerprint)" ]
}

# A .venv that came from launch/pack.sh has its packages, and only has to learn where it is.
set_up_packed() {
  local python
  echo "Setting up the packed $venv." >&2
  if ! python=$(find_python); then
    echo "megaflow needs Python 3.12. Give its path in MEGAFLOW_PYTHON, and run: bash -e $root/launch/environment.sh" >&2
    exit 2
  fi
  "$python" -P "$root/gpu_box/unpack.py" "$root" || exit 2
  fingerprint >"$venv/.installed"
}

set_up() {
  local uv python
  if [ -f "$venv/packed.json" ]; then
    set_up_packed
    return
  fi
  echo "Setting up $venv. The first time, this takes a few minutes and about 10 GB." >&2
  if ! uv=$(find_uv); then
    echo "Could not install uv. Install it, or a Python 3 with venv and pip, and run this again." >&2
    exit 2
  fi
  # With no Python 3.12 on this machine, uv downloads one.
  python=$(find_python || echo 3.12)
  if ! "$venv/bin/python" -c '' 2>/dev/null && ! "$uv" venv --quiet --clear --python "$python" "$venv"; then
    echo "megaflow needs Python 3.12. Install it, or give its path in MEGAFLOW_PYTHON, and run this again." >&2
    exit 2
  fi
  # Without bytecode, importing the engines takes minutes instead of seconds.
  "$uv" pip install --quiet --python "$venv" --compile-bytecode --requirement "$root/requirements.lock"
  "$uv" pip install --quiet --python "$venv" --no-deps --no-build-isolation --editable "$root"
  fingerprint >"$venv/.installed"
}

if ! is_set_up; then
  {
    flock 9 || true # jobs may start at once; not every file system has locks
    is_set_up || set_up
  } 9>"$root/.venv.lock"
fi
export PATH=$venv/bin:$PATH
if [ -f "$venv/variables.sh" ]; then
  # shellcheck source=/dev/null
  source "$venv/variables.sh"
fi
