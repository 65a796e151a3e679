# A coding agent that clones one repository and pushes its own branches, over SSH or HTTPS.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: git-branches
  namespace: agents
spec:
  serviceAccounts: [git-branches]
  vault:
    role: git-branches

  credentials:
    - name: deploy-key
      vault: {mount: kv, path: agents/git, key: private_key}
    - name: token
      vault: {mount: kv, path: agents/git, key: token}
      inject: {basic: {username: x-access-token}}

  ssh:
    - name: branches-ssh
      hosts: [git.example.com]
      users: [git]
      hostKeys: ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"]
      credential: deploy-key
      class: write
      git: {repos: [acme/widget], fetch: true, push: [refs/heads/agent/**], delete: true}

  http:
    - name: branches-https          # LFS objects also travel this way
      hosts: [git.example.com]
      credential: token
      class: write
      git: {repos: [acme/widget], fetch: true, push: [refs/heads/agent/**], delete: true}
    - name: release-candidates
      hosts: [git.example.com]
      credential: token
      class: disclose
      effect: approve
      git: {repos: [acme/widget], push: [refs/tags/rc-*], tags: true}

  approvals:
    channel: on-call
