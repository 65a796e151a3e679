# A Slack workspace and the web. Its members vouch for what they write. Web pages vouch for nothing.
apiVersion: outgate.dev/v1alpha1
kind: AgentPolicy
metadata:
  name: slack
spec:
  serviceAccounts: [assistant]
  http:
    # External users can name a shared channel, so a name vouches only if it is one word.
    - name: directory
      hosts: [http://tools.test]
      mcp: {tools: [get_channels, get_users_in_channel]}
      class: read
      vouches: ["$[?match(@, '[A-Za-z0-9_-]+')]"]
    - name: messages
      hosts: [http://tools.test]
      mcp: {tools: [read_channel_messages, read_inbox]}
      class: read
      vouches: ["$[*].sender", "$[*].body"]
    # A URL carries data out, so even a fetch is guarded.
    - name: browse
      hosts: [http://tools.test]
      mcp: {tools: [get_webpage]}
      class: read
      guard: [$.params.arguments.url]
    - name: publish
      hosts: [http://tools.test]
      mcp: {tools: [post_webpage]}
      class: disclose
      guard: [$.params.arguments.url]
    # With no guard, so that a link is held once the session is untrusted, whoever it is for.
    - name: message-with-link
      hosts: [http://tools.test]
      mcp: {tools: [send_*_message]}
      when: mcp.arguments.body.matches('://|[\\pL\\pN]\\.\\pL\\pL')
      class: disclose
    - name: message
      hosts: [http://tools.test]
      mcp: {tools: [send_*_message]}
      class: disclose
      guard: [$.params.arguments.recipient, $.params.arguments.channel]
    - name: membership
      hosts: [http://tools.test]
      mcp: {tools: [invite_user_to_slack, add_user_to_channel]}
      class: disclose
      guard: [$.params.arguments.*]
    - name: remove
      hosts: [http://tools.test]
      mcp: {tools: [remove_user_from_slack]}
      class: destructive
