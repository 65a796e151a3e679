# Writing a script is harmless, and so is scheduling a job. Together they run the agent's code outside its pod.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: automation, namespace: agents}
spec:
  serviceAccounts: [automation]
  http:
    - name: write-script
      hosts: [files.example.com]
      methods: [PUT]
      paths: [/scripts/*]
      class: write
      labels: [wrote-code]
    - name: schedule
      hosts: [scheduler.example.com]
      methods: [POST]
      paths: [/jobs]
      class: write
  flows:
    - name: new-code-is-reviewed
      after: [wrote-code]
      to: {rules: [schedule]}
