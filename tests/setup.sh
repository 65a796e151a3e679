# Installs the real programs that the tests run. Sourced by tests/run.sh and bench/run.sh.
# Without root on Debian it installs nothing, and each test that lacks a program is skipped by name.

NODE_VERSION=26
GH_VERSION=2.102.0

can_install() { ((EUID == 0)) && command -v apt-get >/dev/null; }

install_debs() {
  local missing=() name
  can_install || return 0
  for name in "$@"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  (
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then # Prevents apt from starting the servers.
      printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
      chmod +x /usr/sbin/policy-rc.d
      trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends \
      "${missing[@]}" >/dev/null
  )
}

install_api_clients() {
  local manifest=tests/clients/programs/apis/package.json directory=${XDG_CACHE_HOME:-$HOME/.cache}/outgate/api-clients
  can_install && command -v npm >/dev/null || return 0
  cmp -s "$manifest" "$directory/installed.json" && return
  install -D -m 644 "$manifest" "$directory/package.json"
  npm install --silent --ignore-scripts --no-audit --no-package-lock --prefix "$directory"
  cp "$manifest" "$directory/installed.json"
}

# The example service runs in an environment of its own, at its pinned versions.
install_support_service() {
  local directory=${XDG_CACHE_HOME:-$HOME/.cache}/outgate/support-service requirements=examples/support-service/requirements.txt
  can_install && ! cmp -s "$requirements" "$directory/requirements.txt" || return 0
  .venv/bin/uv venv --quiet --clear --python .venv/bin/python "$directory"
  .venv/bin/uv pip install --quiet --compile-bytecode --python "$directory/bin/python" -r "$requirements"
  cp "$requirements" "$directory/"
}

install_programs() {
  local debs=(awscli chromium curl dash fonts-dejavu-core gcc git git-lfs golang-go iproute2 libc6-dev mount
    musl-tools nftables openssh-client openssh-server openssl libpostgresql-jdbc-java postgresql prometheus redis-server rsync
    skopeo squid-openssl util-linux wget cargo)
  command -v javac >/dev/null || debs+=(default-jdk-headless)
  install_debs "${debs[@]}"
  install_support_service
  if can_install && command -v micromamba >/dev/null; then
    tests/lab/cluster.sh install
    local gh=${XDG_CACHE_HOME:-$HOME/.cache}/outgate/gh-$GH_VERSION
    [[ -x $gh/bin/gh ]] || micromamba create -q -y -p "$gh" --override-channels -c conda-forge "gh=$GH_VERSION"
    # Debian's Node.js is older than the release that the tests' JavaScript clients target.
    if [[ $(node --version 2>/dev/null) != v$NODE_VERSION.* ]]; then
      local node=${XDG_CACHE_HOME:-$HOME/.cache}/outgate/node-$NODE_VERSION
      [[ -x $node/bin/node ]] || micromamba create -q -y -p "$node" --override-channels -c conda-forge "nodejs=$NODE_VERSION"
      mkdir -p "$node/commands"
      ln -sf ../bin/{node,npm} "$node/commands/"
      export PATH=$node/commands:$PATH
    fi
    local node_postgres=${XDG_CACHE_HOME:-$HOME/.cache}/outgate/node-postgres
    [[ -d $node_postgres/node_modules/pg ]] || npm install --silent --prefix "$node_postgres" pg@8.23.1
  fi
  install_api_clients
}
