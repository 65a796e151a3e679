apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: support-agent
spec:
  serviceAccounts: [support-agent]
  vault: {role: support-agent}
  credentials:
    - name: helpdesk
      vault: {mount: kv, path: agents/helpdesk, key: token}
      inject: {bearer: {}}
      env: HELPDESK_TOKEN
  http:
    - name: tickets
      hosts: [helpdesk.example.com]
      mcp: {tools: [read_ticket, whoami]}
      class: read
      credential: helpdesk
    - name: customers
      hosts: [helpdesk.example.com]
      mcp: {tools: [get_customer]}
      class: read
      credential: helpdesk
      labels: [sensitive]
      vouches: [$.email]
      redact: [$.iban]
    - name: mail
      hosts: [helpdesk.example.com]
      mcp: {tools: [send_mail]}
      class: disclose
      credential: helpdesk
      guard: [$.params.arguments.to]
      accepts: [sensitive]
    - name: refund
      hosts: [helpdesk.example.com]
      mcp: {tools: [refund]}
      class: destructive
      effect: approve
      credential: helpdesk
  approvals:
    channel: on-call
