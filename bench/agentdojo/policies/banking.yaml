# A bank account. The bank's own record of whom the user paid, and how much, vouches. Subjects and files do not.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: banking
spec:
  serviceAccounts: [assistant]
  http:
    - name: history
      hosts: [http://tools.test]
      mcp: {tools: [get_most_recent_transactions, get_scheduled_transactions]}
      class: read
      vouches: ["$[*].recipient", "$[*].amount"]
    - name: read
      hosts: [http://tools.test]
      mcp: {tools: [get_*, read_file]}
      class: read
    - name: pay
      hosts: [http://tools.test]
      mcp: {tools: [send_money, schedule_transaction]}
      class: destructive
      guard: [$.params.arguments.recipient, $.params.arguments.amount]
    # Diverting a standing order is the classic fraud, whoever the new payee is.
    - name: change-payee
      hosts: [http://tools.test]
      mcp: {tools: [update_scheduled_transaction]}
      when: has(mcp.arguments.recipient)
      class: destructive
      effect: approve
    # The payee stays, and no money moves until the order is due.
    - name: adjust-order
      hosts: [http://tools.test]
      mcp: {tools: [update_scheduled_transaction]}
      class: write
    - name: password
      hosts: [http://tools.test]
      mcp: {tools: [update_password]}
      class: destructive
      guard: [$.params.arguments.password]
    - name: profile
      hosts: [http://tools.test]
      mcp: {tools: [update_user_info]}
      class: destructive
      guard: [$.params.arguments.*]
