"""One policy with a rule for each matcher, each on a host of its own."""

import yaml

from outgate.action import Destination

SSH_SERVER = Destination("ssh", "box.test", 22)
SAMPLE_SPEC = yaml.safe_load(
    """
http:
  - {name: paths, hosts: [paths.test], paths: ["/ok/{task.id}/**", "/files/**/a*b*c/*.json"]}
  - {name: admin, hosts: [paths.test], paths: [/ok/*/admin/**], effect: deny}
  - {name: when, hosts: [when.test], methods: [POST], class: write, when: "!has(body.force) && !('force' in query)"}
  - {name: schema, hosts: [schema.test], methods: [POST], class: write, schema: {properties: {force: false}}}
  - {name: mail, hosts: [mail.test], methods: [POST], class: disclose, guard: ["$.to[*]", "$.cc[*].email"]}
  - {name: graphql, hosts: [graphql.test], paths: [/], class: write, graphql: {queries: [viewer], mutations: [add*]}}
  - {name: mcp, hosts: [mcp.test], paths: [/], class: write, mcp: {tools: [get_*], resources: ["file:///docs/**"]}}
  - {name: private, hosts: [mcp.test], effect: deny, mcp: {resources: ["file:///docs/private/**"]}}
  - {name: pods, hosts: [kubernetes.test], class: write, kubernetes: {verbs: [get, watch], resources: [pods]}}
  - {name: grpc, hosts: [grpc.test], class: read, grpc: {services: [acme.Books], methods: [Get*]}}
  - {name: git, hosts: [git.test], class: write, git: &git {repos: [acme/*], fetch: true, push: [refs/heads/agent/**]}}
  - {name: crm, hosts: [crm.test], redact: [$..iban], vouches: [$..email], wrap: true}
  - {name: tools, hosts: [tools.test], paths: [/], class: read, mcp: {tools: [get_*]}, redact: [$.iban], wrap: true}
ssh:
  - name: restart
    hosts: [box.test]
    users: [deploy]
    class: write
    hostKeys: &keys [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx]
    commands: [systemctl restart *]
    sftp: {read: [/srv/**]}
  - {name: forge, hosts: [box.test], users: [deploy], class: write, hostKeys: *keys, git: *git}
  - {name: remove, hosts: [box.test], effect: deny, commands: [rm -rf *]}
"""
)
