# Sourced by tests/run.sh, after tests/setup.sh has installed Node.js.

# The agents of tests/agents. Each Python SDK has an environment of its own, because they need different MCP releases.
install_agents() {
  local directory=${XDG_CACHE_HOME:-$HOME/.cache}/outgate/agents name
  local packages=(@anthropic-ai/claude-code@2.1.361 @openai/codex@0.182.0)
  local version
  version=$(echo "${packages[@]}" | cat - tests/agents/requirements/*.txt | cksum)
  [[ $(cat "$directory/version" 2>/dev/null) != "$version" ]] || return 0
  npm install --silent --no-audit --no-fund --save-exact --prefix "$directory/node" "${packages[@]}"
  for name in openai langgraph; do
    .venv/bin/uv venv -q --allow-existing --python .venv/bin/python "$directory/$name"
    .venv/bin/uv pip sync -q --compile-bytecode --python "$directory/$name/bin/python" "tests/agents/requirements/$name.txt"
  done
  echo "$version" >"$directory/version"
}
