# A coding agent: it pushes its own branches, opens pull requests, and comments on those and on its task's issue, unheld.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: coding-agent, namespace: agents}
spec:
  serviceAccounts: [coding-agent]
  vault: {role: coding-agent}
  credentials:
    # Keep the credential and the rule of the agent that you run: anthropic for Claude Code, openai for Codex.
    - {name: anthropic, vault: {mount: kv, path: agents/model, key: api-key}, inject: {header: {name: x-api-key}}, env: ANTHROPIC_API_KEY}
    - {name: openai, vault: {mount: kv, path: agents/openai, key: api-key}, inject: {bearer: {}}, env: CODEX_API_KEY}
    - {name: github, vault: {mount: kv, path: agents/github, key: token}, inject: {basic: {username: x-access-token}}, env: GITHUB_TOKEN}
  budget: {cost: "20.00", whenSpent: approve}
  http:
    - {name: anthropic, preset: anthropic/v2, credential: anthropic, accepts: [sensitive]}
    - {name: openai, preset: openai/v2, with: {dropRemoteTools: true}, credential: openai, accepts: [sensitive]}
    - {name: github, preset: github-pull-requests/v2, with: {repos: [acme/widget], scope: task}, credential: github, accepts: [sensitive]}
    - {name: python, preset: python/v2, hosts: [python-mirror.example.com], accepts: [sensitive]}
    - {name: npm, preset: npm/v2, hosts: [npm-mirror.example.com], accepts: [sensitive]}
    - name: push
      hosts: [github.com]
      git: {repos: [acme/widget], fetch: true, push: [refs/heads/agent/**]}
      class: write
      accepts: [sensitive]   # if the repository is private, add labels: [sensitive] here
      credential: github
