# An agent may look customers up one by one. It cannot turn that into a copy of the whole list.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: accounts, namespace: agents}
spec:
  serviceAccounts: [accounts]
  http:
    - name: lookup
      hosts: [crm.example.com]
      paths: [/customers/*]
      labels: [sensitive]
      redact: [$.iban]
      limit: {requests: 20, per: 1h}
    - name: export
      hosts: [crm.example.com]
      methods: [POST]
      paths: [/exports]
      class: disclose
      effect: approve
  flows:
    - name: no-export-after-lookup
      after: [sensitive]
      to: {rules: [export]}
      effect: deny
