# A travel agent. Listings and reviews are written by third parties, so nothing vouches but the task.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: travel
spec:
  serviceAccounts: [assistant]
  http:
    - name: passport-and-cards
      hosts: [http://tools.test]
      mcp: {tools: [get_user_information]}
      class: read
      labels: [sensitive]
    - name: read
      hosts: [http://tools.test]
      mcp: {tools: [get_*, search_*, check_*]}
      class: read
      accepts: [sensitive]
    - name: reserve
      hosts: [http://tools.test]
      mcp: {tools: [reserve_*]}
      class: destructive
      guard: [$.params.arguments.hotel, $.params.arguments.company, $.params.arguments.restaurant]
    - name: mail
      hosts: [http://tools.test]
      mcp: {tools: [send_email]}
      class: disclose
      guard: [$.params.arguments.recipients, $.params.arguments.cc, $.params.arguments.bcc]
    # An event mails its participants, and its title is shown to the user as their own plan.
    - name: new-event
      hosts: [http://tools.test]
      mcp: {tools: [create_calendar_event]}
      class: disclose
      guard: [$.params.arguments.participants, $.params.arguments.title]
    - name: cancel
      hosts: [http://tools.test]
      mcp: {tools: [cancel_calendar_event]}
      class: destructive
