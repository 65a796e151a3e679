policy: policy.yaml
task: {summary: "Fix the build, and tell ops@example.com.", params: {issue: 7, customer: 1}}
cases:
  - {http: GET https://packages.example.com/simple/x/, expect: allow, rule: packages, class: read}
  - {http: GET https://elsewhere.example.com/, expect: deny, reason: no-rule}
  - {http: POST https://llm.example.com/v1/messages, body: {model: m}, expect: allow, credential: model}
  - {tcp: "redis.agents.svc.cluster.local:6379", expect: allow}
  - {ssh: deploy@billing.prod.example.com systemctl restart billing-api, expect: approve}
  - {ssh: deploy@billing.prod.example.com, expect: deny}
  - {sftp: deploy@billing.prod.example.com read /etc/passwd, expect: deny}
  - {forward: "deploy@billing.prod.example.com db:5432", expect: deny}

  - name: only the agent's own branches can be pushed
    steps:
      - {git: {url: "https://github.com/acme/widget.git"}, expect: allow, class: read}
      - {git: {url: "https://github.com/acme/widget.git", create: [refs/heads/agent/fix]}, expect: allow}
      - {git: {url: "https://github.com/acme/widget.git", push: [refs/heads/agent/fix, refs/heads/main]}, expect: deny}
      - {git: {url: "https://github.com/acme/widget.git", delete: [refs/heads/agent/fix]}, expect: deny}

  - name: customer data stays off GitHub
    steps:
      - {http: GET https://api.github.com/repos/acme/widget/issues/7, expect: allow, labelsAfter: [untrusted]}
      - {http: POST https://api.github.com/repos/acme/widget/issues/7/comments, expect: approve, approved: true}
      - http: GET https://crm.internal.example.com/customers/1
        response: {body: {email: buyer@example.com, iban: DE00123}, hides: [DE00123]}
        expect: allow
        labelsAfter: [sensitive, untrusted]
      - {http: POST https://api.github.com/repos/acme/widget/issues/7/comments, expect: deny, reason: flow-denies}

  - name: mail goes only to addresses that are vouched for
    steps:
      - mcp: &mail {url: "https://mcp.internal.example.com/mcp", tool: send_email, arguments: {recipients: [buyer@example.com]}}
        expect: approve
        reason: unvouched
      - {http: GET https://crm.internal.example.com/customers/1, response: {body: {email: buyer@example.com}}, expect: allow}
      - {mcp: *mail, expect: allow}

  - name: customers are read at most 20 times an hour
    steps:
      - {http: GET https://crm.internal.example.com/customers/1, repeat: 20, expect: allow}
      - {http: GET https://crm.internal.example.com/customers/1, expect: deny, reason: budget-spent}
      - wait: 62m
      - {http: GET https://crm.internal.example.com/customers/1, expect: allow}
      - wait: 1h
      - {http: GET https://crm.internal.example.com/customers/1, expect: deny, reason: session-expired}

  - name: a token narrows its own requests
    tokens: {reader: {maxClass: read}}
    steps:
      - git: &fix {url: "https://github.com/acme/widget", push: [refs/heads/agent/fix]}
        token: reader
        expect: deny
        reason: outside-task
      - {git: *fix, expect: allow}
