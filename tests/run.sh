#!/usr/bin/env bash
# Installs what the tests need, and runs them. With arguments, passes them to pytest instead.
set -euo pipefail
cd "$(dirname "$0")/.."

source tests/setup.sh
source tests/agents/setup.sh
install_programs
if can_install; then install_agents; fi

pytest=(.venv/bin/pytest -q -p no:cacheprovider)
if (($#)); then exec "${pytest[@]}" "$@"; fi

# The tests of one file share their servers. Many wait on timers, so an extra worker saves a fifth of the time.
# The cluster tests use every core, so they run separately.
"${pytest[@]}" -n $(($(nproc) + 1)) --maxprocesses 4 --dist loadfile --ignore tests/cluster
"${pytest[@]}" tests/cluster
