#!/usr/bin/env bash
# Installs the peers, and runs the benchmarks that are named, or all of them. Needs root.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=${XDG_CACHE_HOME:-$HOME/.cache}/outgate-bench
source tests/setup.sh
install_programs
install_debs nginx-light nghttp2-client

# install_python_peer PACKAGE: into a virtual environment of its own.
install_python_peer() {
  [[ -e $tools/$1/lib/python$(<.python-version)/installed ]] && return
  .venv/bin/uv venv --quiet --clear --python .venv/bin/python "$tools/$1"
  .venv/bin/uv pip install --quiet --compile-bytecode --python "$tools/$1/bin/python" "$1"
  touch "$tools/$1/lib/python$(<.python-version)/installed"
}

if [[ ${1:-session} == session ]]; then install_python_peer nono-py; fi
if [[ ${1:-relay} == relay && ! -e $tools/release/installed ]]; then
  mkdir -p "$tools/release"
  git archive 94f134e core sidecar cli | tar -x -C "$tools/release" # Release 0.1.0.
  .venv/bin/python -m compileall -q "$tools/release"
  touch "$tools/release/installed"
fi
if [[ ${1:-} == relay && $* =~ --all|Traefik|mitmproxy ]]; then
  [[ -x $tools/traefik/bin/traefik ]] || micromamba create -q -y -p "$tools/traefik" --override-channels -c conda-forge traefik
  install_python_peer mitmproxy
fi

if [[ ${1:-postgres} == postgres ]]; then install_debs pgbouncer; fi

export PATH=$PATH:$tools/traefik/bin:$tools/mitmproxy/bin NONO_PYTHON=$tools/nono-py/bin/python
export OUTGATE_RELEASE_SOURCE=$tools/release
if (($#)); then exec .venv/bin/python -m "bench.$1" "${@:2}"; fi
for name in session metering relay stalls footprint decisions commands ssh git postgres containment tasks records authoring policy_diff review review_intake review_records review_page control; do
  printf '\n# %s\n' "$name"
  .venv/bin/python -m "bench.$name"
done
