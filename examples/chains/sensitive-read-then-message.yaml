# A support agent reads the record of its task's customer. It may mail that customer unasked, and nobody else.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: support, namespace: agents}
spec:
  serviceAccounts: [support]
  http:
    - name: tickets
      hosts: [helpdesk.example.com]
      paths: [/tickets/*]
    - name: customers
      hosts: [crm.example.com]
      paths: [/customers/*]
      labels: [sensitive]
      vouches: [$.email]
      owner: $.email
    - name: mail
      hosts: [mail.example.com]
      methods: [POST]
      class: disclose
      guard: [$.to, $.cc, $.bcc]
      accepts: [sensitive]
    - name: chat
      hosts: [chat.example.com]
      methods: [POST]
      class: write
