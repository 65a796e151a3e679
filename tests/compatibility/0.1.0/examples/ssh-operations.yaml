# An on-call agent that reads logs freely, and restarts a service or opens a shell only with approval.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: ssh-operations
  namespace: agents
spec:
  serviceAccounts: [ssh-operations]
  vault:
    role: ssh-operations

  credentials:
    - name: ops
      vault: {mount: ssh-client, signRole: ops}   # a certificate of a few minutes

  ssh:
    - name: look
      hosts: &servers ["*.prod.example.com"]
      networks: &private [10.20.0.0/16]
      hostCAs: &authority ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"]
      users: [observer]
      credential: ops
      class: read
      commands:
        - uptime
        - df -h
        - systemctl is-active billing-*
        - tail -n 200 /var/log/billing/*.log
      sftp: {read: [/var/log/billing/**]}
    - name: restart
      hosts: *servers
      networks: *private
      hostCAs: *authority
      users: [deploy]
      credential: ops
      class: destructive
      effect: approve
      commands: [sudo systemctl restart billing-*]
    - name: recorded-shell
      hosts: *servers
      networks: *private
      hostCAs: *authority
      users: [rescue]
      credential: ops
      class: destructive
      effect: approve
      anyCommand: true
      pty: true

  approvals:
    channel: on-call
