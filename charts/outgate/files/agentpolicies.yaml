# Generated from the policy model by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: agentpolicies.outgate.dev
spec:
  group: outgate.dev
  scope: Namespaced
  names:
    kind: AgentPolicy
    listKind: AgentPolicyList
    plural: agentpolicies
    singular: agentpolicy
    shortNames:
    - agp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Confined
      type: string
      jsonPath: .status.conditions[?(@.type=="Confined")].status
    - name: Mode
      type: string
      jsonPath: .spec.mode
    - name: Locked
      type: boolean
      jsonPath: .spec.locked
    - name: Rules
      type: integer
      jsonPath: .status.rules
    - name: Accounts
      type: string
      jsonPath: .spec.serviceAccounts
    - name: Ceilings
      type: string
      jsonPath: .status.ceilings
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The rules for the pods that carry the label outgate.dev/policy with this name.
        required:
        - spec
        properties:
          spec:
            description: What the agent may do. Anything else is denied.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              serviceAccounts:
                description: Who may use the policy. These accounts cannot run a pod without the sidecar.
                type: array
                items:
                  type: string
              mode:
                description: 'audit forwards and records what matches no rule, with no credential. Default: "enforce".'
                enum:
                - audit
                - enforce
                type: string
                default: enforce
              defaultEffect:
                description: 'approve asks a person about an HTTP request that matches no rule. Default: "deny".'
                enum:
                - approve
                - deny
                type: string
              locked:
                description: Deny everything, and abort open actions.
                type: boolean
                default: false
              vault:
                description: How the sidecar logs in to Vault.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                required:
                - role
                properties:
                  role:
                    description: The role of Vault's Kubernetes auth method that the sidecar logs in as.
                    type: string
                  authMount:
                    description: 'Where that auth method is mounted. Default: "kubernetes".'
                    type: string
                  namespace:
                    description: The Vault namespace to log in to.
                    type: string
                    nullable: true
                  refresh:
                    description: 'How often a secret in use is read again, or its lease renewed. Default: "30s".'
                    type: string
                    pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                    maxLength: 32
                nullable: true
              credentials:
                description: Secrets that the sidecar adds to actions.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  properties:
                    name:
                      description: The name that rules, cards and records use.
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
                    vault:
                      description: Where the secret is in Vault. Required, except for serviceAccount.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - mount
                      properties:
                        mount:
                          description: Where the secrets engine is mounted, such as kv or team/kv.
                          type: string
                        path:
                          description: The secret's path below the mount, as `vault kv get` takes it.
                          type: string
                          nullable: true
                        key:
                          description: The field of the secret that holds the value.
                          type: string
                          nullable: true
                        kvVersion:
                          description: 'The version of the KV engine. Default: 2.'
                          enum:
                          - 1
                          - 2
                          type: integer
                        namespace:
                          description: The secret's Vault namespace, if not that of the login.
                          type: string
                          nullable: true
                        signRole:
                          description: A role of Vault's SSH engine that signs a certificate.
                          type: string
                          nullable: true
                        dynamic:
                          description: Lease a dynamic secret for this session, instead of reading KV.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            parameters:
                              description: What the engine is asked for. With any, the request is a POST.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                    inject:
                      description: 'How the secret is added: exactly one field. An SSH key or certificate needs none.'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        bearer:
                          description: 'Send `Authorization: Bearer SECRET`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                        basic:
                          description: Send HTTP basic authentication.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            username:
                              description: The user name. The secret is the password.
                              type: string
                              nullable: true
                            usernameKey:
                              description: The field of the secret that holds the user name.
                              type: string
                              nullable: true
                            secretAsUsername:
                              description: The secret is the user name, and the password is empty.
                              type: boolean
                          nullable: true
                        header:
                          description: Send the secret in a named header.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          properties:
                            name:
                              description: The header's name.
                              type: string
                            prefix:
                              description: Text to put before the secret.
                              type: string
                          nullable: true
                        query:
                          description: Send the secret in a query parameter.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          properties:
                            name:
                              description: The query parameter's name.
                              type: string
                          nullable: true
                        path:
                          description: Send the secret in the path.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - prefix
                          properties:
                            prefix:
                              description: The path up to the secret, which replaces the rest of that segment.
                              type: string
                              pattern: ^(/[A-Za-z0-9_~:@=-][A-Za-z0-9._~:@=-]*)+/?$|^/$
                              maxLength: 256
                          nullable: true
                        body:
                          description: Send the secret in a field of a JSON or form body.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - field
                          properties:
                            field:
                              description: The field that carries the secret, such as $.token.
                              type: string
                              pattern: ^\$(\.[A-Za-z0-9_-]+){1,16}$
                              maxLength: 256
                          nullable: true
                        message:
                          description: Send the secret in a field of a WebSocket message.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - field
                          properties:
                            field:
                              description: The field that carries the secret, such as $.token.
                              type: string
                              pattern: ^\$(\.[A-Za-z0-9_-]+){1,16}$
                              maxLength: 256
                          nullable: true
                        clientCertificate:
                          description: Present a TLS client certificate.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            certificateKey:
                              description: 'The field of the secret that holds the certificate. Default: "certificate".'
                              type: string
                          nullable: true
                        oauth2:
                          description: Send an OAuth 2 access token, from a client secret or refresh token.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - tokenUrl
                          properties:
                            tokenUrl:
                              description: The token endpoint.
                              type: string
                            clientId:
                              description: The client's id. The secret is the client's secret.
                              type: string
                              nullable: true
                            clientIdKey:
                              description: The field of the secret that holds the client's id.
                              type: string
                              nullable: true
                            scopes:
                              description: The scopes to ask for.
                              type: array
                              items:
                                type: string
                            parameters:
                              description: Further form fields, such as audience or resource.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            clientAuth:
                              description: 'Where the endpoint expects the id and secret. Default: "basic".'
                              enum:
                              - basic
                              - body
                              type: string
                            refreshTokenKey:
                              description: The field of the secret that holds a refresh token. A rotated one is written back.
                              type: string
                              nullable: true
                            exchange:
                              description: 'Exchange the inbound caller''s token: by RFC 8693, or by Entra''s on-behalf-of
                                grant.'
                              enum:
                              - entra
                              - rfc8693
                              type: string
                              nullable: true
                          nullable: true
                        google:
                          description: Send a Google service account's access token.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - scopes
                          properties:
                            scopes:
                              description: The OAuth scopes, each a full URL.
                              type: array
                              minItems: 1
                              items:
                                type: string
                            subject:
                              description: The user to act as, with domain-wide delegation.
                              type: string
                              nullable: true
                            tokenUrl:
                              description: 'The token endpoint. The key file''s token_uri is ignored. Default: "https://oauth2.googleapis.com/token".'
                              type: string
                          nullable: true
                        githubApp:
                          description: Send an installation token for the rule's repositories.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - appId
                          - installationId
                          properties:
                            appId:
                              description: The app's id. The secret is its private key.
                              type: integer
                            installationId:
                              description: The id of the app's installation.
                              type: integer
                            apiUrl:
                              description: 'The root of the REST API. Default: "https://api.github.com".'
                              type: string
                            repositories:
                              description: Names, with no owner, for rules that name none themselves. * is all of them.
                              type: array
                              items:
                                type: string
                            permissions:
                              description: 'The token''s permissions, such as issues: write.'
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                        aws:
                          description: Sign the request with AWS Signature Version 4.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          required:
                          - service
                          - region
                          properties:
                            service:
                              description: The service's signing name, such as s3 or bedrock.
                              type: string
                            region:
                              description: The region to sign for.
                              type: string
                            accessKeyIdKey:
                              description: 'The field of the secret that holds the access key id. Default: "access_key".'
                              type: string
                          nullable: true
                        postgres:
                          description: Log in to a PostgreSQL server.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            username:
                              description: The role to log in as, if the secret does not name it.
                              type: string
                              nullable: true
                            usernameKey:
                              description: 'The field of the secret that holds the role. Default: username.'
                              type: string
                              nullable: true
                          nullable: true
                        serviceAccount:
                          description: Send the pod's Kubernetes token, which only the sidecar mounts. Needs no vault.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                        sshPassword:
                          description: Log in to an SSH server with a password.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                      nullable: true
                    replaces:
                      description: Further fields in which the agent could send its own key.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        headers:
                          description: Headers to remove.
                          type: array
                          items:
                            type: string
                        query:
                          description: Query parameters to remove.
                          type: array
                          items:
                            type: string
                    env:
                      description: A variable that the agent gets, holding a placeholder.
                      type: string
                      nullable: true
                    placeholder:
                      description: 'That variable''s value, for SDKs that check a key''s format. Default: "outgate-placeholder".'
                      type: string
                    approval:
                      description: 'everyUse holds each action that uses it. Default: "none".'
                      enum:
                      - everyUse
                      - none
                      type: string
              http:
                description: Rules for HTTP and HTTPS. No match is a denial.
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
                description: Rules for SSH. No match is a denial.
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
                      description: 'A set of command patterns: linux-read.'
                      type: string
                      nullable: true
                    with:
                      description: The preset's parameters.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    jump:
                      description: A server through which the sidecar reaches the rule's hosts.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - host
                      - user
                      properties:
                        host:
                          description: The jump host, as name or name:port.
                          type: string
                        user:
                          description: The account on the jump host.
                          type: string
                        credential:
                          description: The key, password or certificate for the jump host.
                          type: string
                          pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                          maxLength: 63
                          nullable: true
                        hostKeys:
                          description: The jump host's public keys, each as TYPE BASE64.
                          type: array
                          items:
                            type: string
                        hostCAs:
                          description: Public keys of CAs that may certify the jump host's key.
                          type: array
                          items:
                            type: string
                      nullable: true
                    users:
                      description: 'Accounts on the server. Default on a deny rule: all.'
                      type: array
                      items:
                        type: string
                    credential:
                      description: The key, password or certificate to log in with.
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
                      nullable: true
                    hostKeys:
                      description: The server's public keys, each as TYPE BASE64.
                      type: array
                      items:
                        type: string
                    hostCAs:
                      description: Public keys of CAs that may certify the server's key.
                      type: array
                      items:
                        type: string
                    commands:
                      description: Commands, matched as words. * is a word, or the rest when last, but no option. [a|b] is
                        optional.
                      type: array
                      items:
                        type: string
                    anyCommand:
                      description: Permit any shell text, and interactive shells.
                      type: boolean
                    stdin:
                      description: Pass standard input to the command.
                      type: boolean
                    pty:
                      description: Permit a terminal.
                      type: boolean
                    env:
                      description: Variables to pass, such as LANG or LC_*. Others are dropped.
                      type: array
                      items:
                        type: string
                    sftp:
                      description: Permit sftp, and scp over it, by path.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        read:
                          description: Absolute paths that may be read or listed, such as /var/log/**.
                          type: array
                          items:
                            type: string
                        write:
                          description: Absolute paths that may be created, changed or removed.
                          type: array
                          items:
                            type: string
                      nullable: true
                    forward:
                      description: Destinations of ssh -L and -W, each as host:port.
                      type: array
                      items:
                        type: string
                    git:
                      description: Match git by repository and ref.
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
              postgres:
                description: Rules for PostgreSQL. No match is a denial.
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
                    databases:
                      description: 'Databases, by name. Default on a deny rule: all.'
                      type: array
                      items:
                        type: string
                    credential:
                      description: The user name and password that the sidecar logs in with.
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
                      nullable: true
                    tls:
                      description: 'Connect to the server with TLS, and verify its certificate. Default: true.'
                      type: boolean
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
                    statements:
                      description: 'Kinds of statement, at every depth. Default on a deny rule: all.'
                      type: array
                      items:
                        enum:
                        - alter
                        - call
                        - create
                        - delete
                        - drop
                        - insert
                        - select
                        - truncate
                        - update
                        type: string
                    tables:
                      description: 'Tables and views, as schema.table or schema.*. Default on a deny rule: all.'
                      type: array
                      items:
                        type: string
                    functions:
                      description: Functions and procedures besides the harmless built-in ones, as schema.name.
                      type: array
                      items:
                        type: string
                    denyColumns:
                      description: Columns that no statement may use, as schema.table.column. They bind later rules too.
                      type: array
                      items:
                        type: string
                    maxRows:
                      description: A statement or cursor that returns more rows fails.
                      type: integer
                      minimum: 1
                      maximum: 2147483646
                      nullable: true
                    settings:
                      description: 'Custom settings for each statement, such as app.tenant: "{task.tenant}".'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    guard:
                      description: Columns, as schema.table.column, whose written or selected values must be vouched for.
                      type: array
                      items:
                        type: string
                    vouches:
                      description: Columns, as schema.table.column, whose returned values are trusted.
                      type: array
                      items:
                        type: string
                    vouchesAlways:
                      description: Vouch even if a value that is not vouched for selected the rows.
                      type: boolean
                    owner:
                      description: Columns, as schema.table.column, that say whose sensitive record a row of that table is.
                      type: array
                      items:
                        type: string
              tcp:
                description: Other protocols, relayed by name and port without inspection.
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
              upstreamCA:
                description: Trust these CAs and the public ones, wherever no rule has its own upstreamCA.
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
              inbound:
                description: Who may connect to the agent.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  ports:
                    description: TCP ports that others may connect to. The session starts untrusted.
                    type: array
                    items:
                      type: integer
                      minimum: 1
                      maximum: 65535
                  http:
                    description: HTTP ports on which the sidecar verifies each caller and makes a task.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - port
                      - issuer
                      - audience
                      properties:
                        port:
                          description: The port on which the agent serves plain HTTP/1.1.
                          type: integer
                          minimum: 1
                          maximum: 65535
                        issuer:
                          description: The OIDC issuer of the callers' bearer tokens.
                          type: string
                          pattern: ^https?://[^\s/?#@]+(/[^\s?#]*)?$
                          maxLength: 2048
                        audience:
                          description: The audience that a caller's token must have.
                          type: string
                        issuerCa:
                          description: 'The issuer''s CA, as PEM. Default: the public CAs and upstreamCA.'
                          type: string
                          nullable: true
                        principalClaim:
                          description: 'The claim that is the task''s principal. Default: "sub".'
                          type: string
                        params:
                          description: The task's parameters, each with the claim that it comes from.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        conversation:
                          description: 'Where a request names its conversation. Default: a principal has one task.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            header:
                              description: The header that has the conversation's id.
                              type: string
                              pattern: ^[A-Za-z0-9-]+$
                              maxLength: 255
                              nullable: true
                            path:
                              description: The start of the path, as in /threads/{id}. * is any segment.
                              type: string
                              pattern: ^(/[A-Za-z0-9._~*-]+)*/\{id\}$
                              maxLength: 255
                              nullable: true
                            body:
                              description: The JSONPath of the id in the body, such as $.conversation_id.
                              type: string
                              nullable: true
                          nullable: true
                        summary:
                          description: The JSONPath of the user's own words in the body, which the task then vouches for.
                          type: string
                          nullable: true
              flows:
                description: What a session may do after what it has read.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  properties:
                    name:
                      description: untrusted-then-act and sensitive-then-sink replace the built-in flows.
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
                    after:
                      description: The flow applies once the session has all of these labels.
                      type: array
                      items:
                        type: string
                        pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                        maxLength: 63
                    to:
                      description: 'Default: every rule that neither gives nor accepts those labels.'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        classes:
                          description: Actions of these classes.
                          type: array
                          items:
                            description: The risk of an action, in ascending order.
                            enum:
                            - destructive
                            - disclose
                            - read
                            - write
                            type: string
                        rules:
                          description: Actions under these rules.
                          type: array
                          items:
                            type: string
                            pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                            maxLength: 63
                      nullable: true
                    effect:
                      description: 'approve or deny. allow turns a built-in flow off. Default: "approve".'
                      enum:
                      - allow
                      - approve
                      - deny
                      type: string
              budget:
                description: The most that a session, or all pods of a Job, may spend.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  requests:
                    description: Actions of any class.
                    type: integer
                    minimum: 0
                    maximum: 9007199254740992
                    nullable: true
                  write:
                    description: Actions of class write.
                    type: integer
                    minimum: 0
                    maximum: 9007199254740992
                    nullable: true
                  disclose:
                    description: Actions of class disclose.
                    type: integer
                    minimum: 0
                    maximum: 9007199254740992
                    nullable: true
                  destructive:
                    description: Actions of class destructive.
                    type: integer
                    minimum: 0
                    maximum: 9007199254740992
                    nullable: true
                  bytesOut:
                    description: Targets, headers and bodies sent, such as 100Mi.
                    x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                  tokens:
                    description: Input and output tokens of model calls, including cached ones.
                    type: integer
                    minimum: 0
                    maximum: 9007199254740992
                    nullable: true
                  cost:
                    description: US dollars for model calls, as in "5.00".
                    x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                  whenSpent:
                    description: 'approve asks a person for the same amount again, once tokens or cost is spent. Default:
                      "deny".'
                    enum:
                    - approve
                    - deny
                    type: string
                nullable: true
              budgets:
                description: The most that may be spent in a period, on all pods.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - for
                  - per
                  properties:
                    requests:
                      description: Actions of any class.
                      type: integer
                      minimum: 0
                      maximum: 9007199254740992
                      nullable: true
                    write:
                      description: Actions of class write.
                      type: integer
                      minimum: 0
                      maximum: 9007199254740992
                      nullable: true
                    disclose:
                      description: Actions of class disclose.
                      type: integer
                      minimum: 0
                      maximum: 9007199254740992
                      nullable: true
                    destructive:
                      description: Actions of class destructive.
                      type: integer
                      minimum: 0
                      maximum: 9007199254740992
                      nullable: true
                    bytesOut:
                      description: Targets, headers and bodies sent, such as 100Mi.
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    tokens:
                      description: Input and output tokens of model calls, including cached ones.
                      type: integer
                      minimum: 0
                      maximum: 9007199254740992
                      nullable: true
                    cost:
                      description: US dollars for model calls, as in "5.00".
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    whenSpent:
                      description: 'approve asks a person for the same amount again, once tokens or cost is spent. Default:
                        "deny".'
                      enum:
                      - approve
                      - deny
                      type: string
                    for:
                      description: 'What is counted: each task, each principal, or the whole policy.'
                      enum:
                      - policy
                      - principal
                      - task
                      type: string
                    per:
                      description: In any period of this length.
                      type: string
                      pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                      maxLength: 32
              prices:
                description: Prices of models, instead of the built-in ones.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - model
                  - input
                  - output
                  properties:
                    model:
                      description: The name that a call gives. It also covers that name with a date after it.
                      type: string
                      pattern: ^[A-Za-z0-9][A-Za-z0-9._:/@-]*$
                      maxLength: 256
                    input:
                      description: US dollars for a million input tokens.
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    output:
                      description: US dollars for a million output tokens, which include reasoning.
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    tier:
                      description: 'A service tier or speed, such as priority or fast. Default: the standard one.'
                      type: string
                    above:
                      description: Applies to a call with more input tokens than this.
                      type: integer
                      minimum: 0
                    cached:
                      description: 'For input that is read from the cache. Default: as input.'
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    cacheWrite:
                      description: 'For input that is written to the cache. Default: as input.'
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    cacheWriteLong:
                      description: 'For input that is cached for an hour. Default: as cacheWrite.'
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    audioInput:
                      description: 'For audio input. Default: as input.'
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    mediaOutput:
                      description: 'For audio or image output. Default: as output.'
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
                    searches:
                      description: 'US dollars for a thousand web searches by the provider. Default: "0".'
                      x-kubernetes-preserve-unknown-fields: true
                      nullable: true
              signals:
                description: Patterns in outgoing data that hold an action.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  secrets:
                    description: 'Hold an action that would send something shaped like a secret. Default: true.'
                    type: boolean
                  sensitiveValues:
                    description: 'Hold one that would send a value from a sensitive response. Default: true.'
                    type: boolean
                  remoteContent:
                    description: 'Hold one that would publish markup which loads a remote URL. Default: true.'
                    type: boolean
              approvals:
                description: Who is asked about a held action.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  channel:
                    description: A channel in the review service's configuration.
                    type: string
                    pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                    maxLength: 63
                    nullable: true
                  hold:
                    description: 'How long a held HTTP request waits before it gets 428. Default: "25s".'
                    type: string
                    pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                    maxLength: 32
                  expiresAfter:
                    description: 'When an unanswered or unused approval expires. Default: "15m".'
                    type: string
                    pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                    maxLength: 32
                  approvers:
                    description: Narrows who may answer for this namespace.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      users:
                        description: People who may answer.
                        type: array
                        items:
                          type: string
                      groups:
                        description: Groups whose members may answer.
                        type: array
                        items:
                          type: string
                    nullable: true
                  quorum:
                    description: 'How many distinct people must approve. Default: 1.'
                    type: integer
                    minimum: 1
                    maximum: 10
                  excludePrincipal:
                    description: The task's own principal may not approve.
                    type: boolean
                  escalation:
                    description: Ask a second channel if nobody answers.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    required:
                    - channel
                    - after
                    properties:
                      channel:
                        description: The second channel.
                        type: string
                        pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                        maxLength: 63
                      after:
                        description: How long the first channel has to answer.
                        type: string
                        pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                        maxLength: 32
                    nullable: true
                  onDeny:
                    description: 'endSession also revokes the session on a denial. Default: "refuse".'
                    enum:
                    - endSession
                    - refuse
                    type: string
              session:
                description: Conditions on each pod's session.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  approval:
                    description: 'required: a person admits each pod before its first action. Default: "none".'
                    enum:
                    - none
                    - required
                    type: string
                  expiresAfter:
                    description: 'How long the session may act. Default: never.'
                    type: string
                    pattern: ^([0-9]{1,6}(ms|s|m|h|d))+$
                    maxLength: 32
                    nullable: true
                  isolation:
                    description: 'perTask keeps labels and vouched values apart for each task. Default: "session".'
                    enum:
                    - perTask
                    - session
                    type: string
                  task:
                    description: 'required: an action with no task is refused, except a handshake. Default: "optional".'
                    enum:
                    - optional
                    - required
                    type: string
                  tasklessRules:
                    description: Rules for traffic that has no task, as at start-up. No flow holds such a read.
                    type: array
                    items:
                      type: string
                      pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                      maxLength: 63
          status:
            type: object
            description: Set by the operator.
            properties:
              conditions:
                type: array
                description: The operator's view of the policy.
                items:
                  type: object
                  required:
                  - type
                  - status
                  properties:
                    type:
                      type: string
                      description: 'Ready: the policy is served to sidecars. Confined: each of its pods has one.'
                    status:
                      type: string
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                      description: One word for the cause.
                    message:
                      type: string
                      description: The cause, for a person.
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    observedGeneration:
                      type: integer
                      description: The generation that the condition describes.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                type: integer
                description: The generation that the operator last compiled.
              rules:
                type: integer
                description: How many rules the policy has, with its presets expanded.
              unconfinedPods:
                type: array
                description: The first pods that have no sidecar.
                items:
                  type: string
              unconfinedPodCount:
                type: integer
                description: How many pods of the policy have no sidecar.
              ceilings:
                type: array
                description: The ClusterAgentPolicies that limit this one.
                items:
                  type: string
              ceilingEffects:
                type: array
                description: What they change of it.
                items:
                  type: string
              auditModeForbidden:
                type: boolean
                description: The policy asks for audit mode, and a ceiling enforces it.
