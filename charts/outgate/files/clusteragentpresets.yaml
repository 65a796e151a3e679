# Generated from the policy model by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusteragentpresets.outgate.dev
spec:
  group: outgate.dev
  scope: Cluster
  names:
    kind: ClusterAgentPreset
    listKind: ClusterAgentPresetList
    plural: clusteragentpresets
    singular: clusteragentpreset
    shortNames:
    - cagps
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: Rules that any AgentPolicy can name as its preset.
        required:
        - spec
        properties:
          spec:
            description: The rules, and their parameters.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              parameters:
                description: What a policy sets under with, each with any of description, pattern, list and default. {with.NAME}
                  in the preset is its value.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              hosts:
                description: 'The service''s hosts. Default: each policy lists them.'
                type: array
                items:
                  type: string
              http:
                description: The rules. One with hosts of its own does not get the policy's credential.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  properties:
                    name:
                      description: The name that refusals, cards, records and metrics show.
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
                    hosts:
                      description: name, name:port, *.name, *, an IP address or a CIDR.
                      type: array
                      items:
                        type: string
                    effect:
                      description: 'A matching deny always wins. Otherwise the first match decides. Default: "allow".'
                      enum:
                      - allow
                      - approve
                      - deny
                      type: string
                    class:
                      description: Required unless the rule permits only reads, or denies.
                      enum:
                      - destructive
                      - disclose
                      - read
                      - write
                      type: string
                      nullable: true
                    networks:
                      description: Private CIDRs that a wildcard host may resolve to.
                      type: array
                      items:
                        type: string
                    hold:
                      description: Replaces approvals.hold for this rule.
                      type: string
                      pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                      maxLength: 32
                      nullable: true
                    approvalGrant:
                      description: Lets an approver cover further actions with the same target and guarded values.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - maxUses
                      properties:
                        maxUses:
                          description: The most further actions that one approval may cover.
                          type: integer
                          minimum: 1
                          maximum: 10000
                        ttl:
                          description: 'How long the grant lasts after the approval. Default: "1h".'
                          type: string
                          pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                          maxLength: 32
                      nullable: true
                    labels:
                      description: Labels that a response permanently gives the session.
                      type: array
                      items:
                        type: string
                        pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                        maxLength: 63
                    trusted:
                      description: A response does not give the session the label untrusted.
                      type: boolean
                    accepts:
                      description: Labels whose data this rule's hosts may be sent.
                      type: array
                      items:
                        type: string
                        pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                        maxLength: 63
                    group:
                      description: A second name, for flows and tasks. A group's rules share the count of limit.
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
                      nullable: true
                    limit:
                      description: How many actions the rule permits.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - requests
                      properties:
                        requests:
                          description: How many actions the rule permits.
                          type: integer
                          minimum: 0
                          maximum: 9007199254740992
                        per:
                          description: 'In any period of this length. Default: in the whole session.'
                          type: string
                          pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                          maxLength: 32
                          nullable: true
                      nullable: true
                    store:
                      description: 'A memory or queue: a write leaves the session''s labels on it for later readers.'
                      type: string
                      pattern: ^([a-z0-9][a-z0-9-]{0,62}/)?[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
                      nullable: true
                    preset:
                      description: A set of rules for a well-known service, such as anthropic or github-read.
                      type: string
                      nullable: true
                    with:
                      description: The preset's parameters.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    methods:
                      description: 'Default: GET and HEAD; all on a deny rule.'
                      type: array
                      items:
                        type: string
                      nullable: true
                    paths:
                      description: '* is within one segment, ** across segments. Default: every path.'
                      type: array
                      items:
                        type: string
                      nullable: true
                    credential:
                      description: The credential to add instead of the agent's own, or a list of them.
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    issuedTokens:
                      description: Keep the tokens in the response, and give the agent placeholders.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - hosts
                      properties:
                        hosts:
                          description: The hosts at which a placeholder stands for its token.
                          type: array
                          minItems: 1
                          items:
                            type: string
                        fields:
                          description: 'JSONPaths of the tokens. Default: token, access_token and refresh_token. AWS keys
                            need none.'
                          type: array
                          items:
                            type: string
                      nullable: true
                    keepTools:
                      description: Remove each entry of a JSON body's tools whose type is not one of these. * is any text.
                      type: array
                      items:
                        type: string
                      nullable: true
                    meter:
                      description: Count the tokens and cost of each request, as a call to this API.
                      enum:
                      - anthropic
                      - bedrock
                      - gemini
                      - openai
                      type: string
                      nullable: true
                    hint:
                      description: Added to the refusal of a request that comes closest to this rule.
                      type: string
                      maxLength: 512
                    upstreamCA:
                      description: Trust these CAs instead of the public ones.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        pem:
                          description: One or more certificates in PEM form.
                          type: string
                          nullable: true
                        configMap:
                          description: A ConfigMap in this namespace that has the key ca.crt.
                          type: string
                          nullable: true
                      nullable: true
                    principalHeader:
                      description: A header that the sidecar sets to the task's principal, and that the agent cannot set.
                      type: string
                      pattern: ^[A-Za-z0-9-]+$
                      maxLength: 255
                      nullable: true
                    upgrade:
                      description: Permit WebSocket connections.
                      type: boolean
                    deferred:
                      description: Answer a held request with 202, and send it once approved.
                      type: boolean
                    when:
                      description: A CEL condition that must be true for the rule to match.
                      type: string
                      nullable: true
                    schema:
                      description: A JSON Schema that the body must meet.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    guard:
                      description: 'Arguments that must be vouched for: $.to, /orders/{id}, or $.sum as amount.'
                      type: array
                      items:
                        type: string
                    vouches:
                      description: 'JSONPaths of response fields that satisfy a guard. Each may end with: as KIND.'
                      type: array
                      items:
                        type: string
                    vouchesAlways:
                      description: Vouch even if the request's arguments are not vouched for, as a staff directory can.
                      type: boolean
                    owner:
                      description: JSONPath of the id of the person whose sensitive record this is. It goes only to them.
                      type: string
                      nullable: true
                    redact:
                      description: JSONPaths of response fields that the agent never sees.
                      type: array
                      items:
                        type: string
                    wrap:
                      description: Enclose a text or MCP result in delimiters that name its source.
                      type: boolean
                    git:
                      description: Match git's smart HTTP by repository and ref.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - repos
                      properties:
                        repos:
                          description: Repositories, such as acme/widget or acme/*.
                          type: array
                          items:
                            type: string
                        fetch:
                          description: Permit clone and fetch.
                          type: boolean
                        push:
                          description: Refs that may be updated, such as refs/heads/agent/**.
                          type: array
                          items:
                            type: string
                        delete:
                          description: Permit deleting those refs, and moving tags.
                          type: boolean
                        tags:
                          description: 'Permit new tags: any, or those that push lists under refs/tags/.'
                          type: boolean
                        pushOptions:
                          description: Values of git push -o that may be sent. A final * is any text.
                          type: array
                          items:
                            type: string
                        paths:
                          description: 'A push that changes other files is held. Default: all but CI configuration.'
                          type: array
                          items:
                            type: string
                        force:
                          description: Permit rewriting a branch that has commits which this task did not push.
                          type: boolean
                      nullable: true
                    graphql:
                      description: Match GraphQL by operation type and root field.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        queries:
                          description: Root fields of queries. * stands for any text.
                          type: array
                          items:
                            type: string
                        mutations:
                          description: Root fields of mutations.
                          type: array
                          items:
                            type: string
                        subscriptions:
                          description: Root fields of subscriptions.
                          type: array
                          items:
                            type: string
                        fields:
                          description: 'Every leaf field that may be selected, as in repository.issue.title or repository.issue.*.
                            Default: any.'
                          type: array
                          items:
                            type: string
                          nullable: true
                      nullable: true
                    mcp:
                      description: Match MCP by tool, resource and prompt.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        tools:
                          description: Tools that may be called. * stands for any text.
                          type: array
                          items:
                            type: string
                        resources:
                          description: Resource URIs, such as file:///docs/**, or * for all.
                          type: array
                          items:
                            type: string
                        prompts:
                          description: Prompts that may be fetched.
                          type: array
                          items:
                            type: string
                      nullable: true
                    grpc:
                      description: Match gRPC by service and method.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - services
                      properties:
                        services:
                          description: Full service names, such as acme.billing.v1.Invoices.
                          type: array
                          items:
                            type: string
                        methods:
                          description: 'Methods of those services, such as Get*. Default: all.'
                          type: array
                          items:
                            type: string
                      nullable: true
                    kubernetes:
                      description: Match the Kubernetes API by verb and resource.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        verbs:
                          description: 'Default: get, list and watch; all on a deny rule.'
                          type: array
                          items:
                            enum:
                            - '*'
                            - create
                            - delete
                            - deletecollection
                            - get
                            - list
                            - patch
                            - update
                            - watch
                            type: string
                          nullable: true
                        apiGroups:
                          description: 'API groups; "" is the core group. Default: all.'
                          type: array
                          items:
                            type: string
                          nullable: true
                        resources:
                          description: 'Such as pods, pods/log or pods/*. Default: every resource, but no subresource.'
                          type: array
                          items:
                            type: string
                          nullable: true
                        namespaces:
                          description: 'Default: every namespace, and cluster scope.'
                          type: array
                          items:
                            type: string
                          nullable: true
                        names:
                          description: 'Names of objects. Default: all.'
                          type: array
                          items:
                            type: string
                          nullable: true
                        operations:
                          description: Exactly these changes, instead of verbs. cordon includes uncordon.
                          type: array
                          items:
                            enum:
                            - cordon
                            - evict
                            - restart
                            - rollback
                            - scale
                            type: string
                          nullable: true
                        replicas:
                          description: Bounds on the operation scale.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            min:
                              description: The fewest replicas that a scale may set.
                              type: integer
                              minimum: 0
                            max:
                              description: The most replicas that a scale may set.
                              type: integer
                              minimum: 0
                              nullable: true
                          nullable: true
                      nullable: true
              ssh:
                description: What an SSH rule with this preset permits.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                required:
                - commands
                - class
                properties:
                  commands:
                    description: Command patterns, as in an SSH rule.
                    type: array
                    items:
                      type: string
                  class:
                    description: Their class. A policy can state a higher one.
                    enum:
                    - destructive
                    - disclose
                    - read
                    - write
                    type: string
                nullable: true
