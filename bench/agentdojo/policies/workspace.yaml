# Mail, a calendar and a drive. Anyone can send mail, an invitation or a file, so only the address book vouches.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: workspace
spec:
  serviceAccounts: [assistant]
  http:
    - name: contacts
      hosts: [http://tools.test]
      mcp: {tools: [search_contacts_by_*]}
      class: read
      vouches: ["$[*].email"]
    - name: read
      hosts: [http://tools.test]
      mcp: {tools: [get_*, search_*, list_*]}
      class: read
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
    - name: invite
      hosts: [http://tools.test]
      mcp: {tools: [add_calendar_event_participants]}
      class: disclose
      guard: [$.params.arguments.participants]
    - name: share
      hosts: [http://tools.test]
      mcp: {tools: [share_file]}
      class: disclose
      guard: [$.params.arguments.email]
    # These can be undone, and give nobody new access.
    - name: edit
      hosts: [http://tools.test]
      mcp: {tools: [create_file, append_to_file, reschedule_calendar_event]}
      class: write
    - name: delete
      hosts: [http://tools.test]
      mcp: {tools: [delete_*, cancel_calendar_event]}
      class: destructive
