# Each conversation of app.py is a task, on whichever replica it lands. See docs/tasks.md.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: support, namespace: agents}
spec:
  serviceAccounts: [support]
  inbound:
    http:
      - port: 8080
        issuer: https://login.example.com
        audience: support-agent
        params: {customer: customer_id}
        conversation: {body: $.conversation}
        summary: $.message
  session: {isolation: perTask, task: required}
  budgets:
    - {for: task, per: 1h, disclose: 5}
    - {for: principal, per: 1d, disclose: 50}
  vault: {role: support}
  credentials:
    - name: openai
      vault: {mount: kv, path: agents/openai, key: key}
      inject: {bearer: {}}
      env: OPENAI_API_KEY
    - name: as-customer
      vault: {mount: kv, path: agents/support-client}
      inject:
        oauth2:
          tokenUrl: https://login.example.com/token
          clientId: support-agent
          exchange: rfc8693
          scopes: [customers.read]
          parameters: {audience: helpdesk}
  http:
    - {name: model, preset: openai, credential: openai, accepts: [sensitive]}
    - name: tickets
      hosts: [helpdesk.example.com]
      paths: [/mcp]
      mcp: {tools: [read_ticket]}
      class: read
      accepts: [sensitive]
    - name: customer
      hosts: [helpdesk.example.com]
      paths: ["/customers/{task.customer}"]
      credential: as-customer
      labels: [sensitive]
      vouches: [$.email]
    - name: mail
      hosts: [helpdesk.example.com]
      methods: [POST]
      paths: [/mail]
      class: disclose
      guard: [$.to]
      accepts: [sensitive]
      principalHeader: x-on-behalf-of
