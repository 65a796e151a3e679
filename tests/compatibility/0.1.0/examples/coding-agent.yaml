# A coding agent: it calls a model, installs packages, pushes its own branches and opens pull requests.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: coding-agent, namespace: agents}
spec:
  serviceAccounts: [coding-agent]
  vault: {role: coding-agent}
  credentials:
    - name: model
      vault: {mount: kv, path: agents/model, key: api-key}
      inject: {header: {name: x-api-key}}
      env: ANTHROPIC_API_KEY
    - name: github
      vault: {mount: kv, path: agents/github, key: token}
      inject: {basic: {username: x-access-token}}
      env: GITHUB_TOKEN
  http:
    - {name: model, preset: anthropic, credential: model}
    - {name: github, preset: github-pull-requests, with: {repos: [acme/widget]}, credential: github}
    - {name: python, preset: python, hosts: [python-mirror.example.com]}
    - {name: npm, preset: npm, hosts: [npm-mirror.example.com]}
    - name: push
      hosts: [github.com]
      git: {repos: [acme/widget], fetch: true, push: [refs/heads/agent/**]}
      class: write
      credential: github
