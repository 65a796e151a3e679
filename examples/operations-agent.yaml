# An agent that diagnoses a cluster and its servers freely, and restarts or scales only with approval.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: operations-agent, namespace: agents}
spec:
  serviceAccounts: [operations-agent]
  vault: {role: operations-agent}
  credentials:
    - {name: cluster, inject: {serviceAccount: {}}}
    - {name: servers, vault: {mount: ssh-client, signRole: deploy}}

  http:
    - name: inspect
      preset: kubernetes-read/v2
      with: {namespaces: [shop]}
      credential: cluster
      upstreamCA: &cluster-ca {configMap: kube-root-ca.crt}
    - name: operate
      hosts: [kubernetes.default.svc]
      kubernetes: {operations: [restart, scale, rollback], namespaces: [shop], replicas: {min: 1, max: 10}}
      credential: cluster
      upstreamCA: *cluster-ca
      class: write
      effect: approve

  ssh:
    - name: diagnose
      preset: linux-read
      hosts: &servers [web-1.example.com]
      hostKeys: &host-keys ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"]
      users: [deploy]
      credential: servers
    - name: restart-service
      commands: [sudo systemctl restart nginx]
      hosts: *servers
      hostKeys: *host-keys
      users: [deploy]
      credential: servers
      class: destructive
      effect: approve

  approvals: {channel: on-call, hold: 5s}
