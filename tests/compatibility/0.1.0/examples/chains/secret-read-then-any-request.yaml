# Even a GET can carry a secret out. Once the agent has read one, it can reach only the service that has it.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: deployer, namespace: agents}
spec:
  serviceAccounts: [deployer]
  http:
    - name: settings
      hosts: [config.example.com]
      paths: [/secrets/**]
      labels: [secret]
    - name: deploy
      hosts: [config.example.com]
      methods: [POST]
      paths: [/deployments]
      class: write
      accepts: [secret]
    - name: web
      hosts: ["*"]
  flows:
    - name: secrets-stay-in
      after: [secret]
      effect: deny
