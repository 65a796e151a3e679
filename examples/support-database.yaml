# A support agent that reads one tenant's orders and issues refunds, with no database password in its pod.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata: {name: support-database, namespace: agents}
spec:
  serviceAccounts: [support]
  vault: {role: support}
  credentials:
    - name: db
      vault: {mount: database, path: creds/support, key: password, dynamic: {}}
      inject: {postgres: {usernameKey: username}}
  postgres:
    - name: orders
      hosts: ["db.example.com:5432"]
      databases: [shop]
      credential: db
      statements: [select]
      tables: [public.orders, public.customers]
      denyColumns: [public.customers.card_number]
      maxRows: 200
      settings: {app.tenant: "{task.tenant}"}
      vouches: [public.orders.id]
      labels: [sensitive]
    # A refund for an order that the task names, or that a lookup returned, needs no approval.
    - name: refunds
      hosts: ["db.example.com:5432"]
      databases: [shop]
      credential: db
      statements: [insert]
      tables: [public.refunds]
      class: destructive
      guard: [public.refunds.order_id]
      accepts: [sensitive]
