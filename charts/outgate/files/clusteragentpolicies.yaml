# Generated from the policy model by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusteragentpolicies.outgate.dev
spec:
  group: outgate.dev
  scope: Cluster
  names:
    kind: ClusterAgentPolicy
    listKind: ClusterAgentPolicyList
    plural: clusteragentpolicies
    singular: clusteragentpolicy
    shortNames:
    - cagp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Approval above
      type: string
      jsonPath: .spec.approvalAbove
    - name: Stopped
      type: integer
      jsonPath: .status.stopped
    - name: Restricted
      type: integer
      jsonPath: .status.restricted
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A ceiling on AgentPolicies.
        required:
        - spec
        properties:
          spec:
            description: What no policy in the selected namespaces can exceed.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              namespaceSelector:
                description: 'Whose policies this limits. Default: every namespace''s.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  matchLabels:
                    description: Labels that the namespace has.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  matchExpressions:
                    description: Tests that the namespace passes.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required:
                      - key
                      - operator
                      properties:
                        key:
                          description: A label of the namespace.
                          type: string
                        operator:
                          description: How the label is tested.
                          enum:
                          - DoesNotExist
                          - Exists
                          - In
                          - NotIn
                          type: string
                        values:
                          description: For In and NotIn.
                          type: array
                          items:
                            type: string
              deniedHosts:
                description: name, *.name, *, an IP address or a CIDR. Denied on every port and protocol.
                type: array
                items:
                  type: string
              allowedHosts:
                description: 'The only hosts that may be reached, such as *.{namespace}.svc. deniedHosts wins. Default: any.'
                type: array
                items:
                  type: string
                nullable: true
              vaultPaths:
                description: 'The only API paths that credentials may use, such as kv/data/{namespace}/**. Default: any.'
                type: array
                items:
                  type: string
                nullable: true
              vaultRoles:
                description: 'The only values of vault.role, such as {namespace}.*. Default: any.'
                type: array
                items:
                  type: string
                nullable: true
              credentialHosts:
                description: Where the secret at a Vault path may be sent.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - vaultPaths
                  - hosts
                  properties:
                    vaultPaths:
                      description: API paths, such as kv/data/shared/github.
                      type: array
                      minItems: 1
                      items:
                        type: string
                    hosts:
                      description: The only hosts that may be sent those secrets. http://name permits cleartext too.
                      type: array
                      items:
                        type: string
              approvalAbove:
                description: Every action of a higher class needs a person's approval.
                enum:
                - disclose
                - read
                - write
                type: string
                nullable: true
              forbidAuditMode:
                description: A policy in audit mode is enforced all the same.
                type: boolean
              prices:
                description: Prices of models, instead of a policy's and the built-in ones.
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
              readExceptions:
                description: What a team's rule may call a read although it could write, such as a search.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required:
                  - hosts
                  properties:
                    hosts:
                      description: The rule's hosts must all be among these.
                      type: array
                      minItems: 1
                      items:
                        type: string
                    methods:
                      description: 'An HTTP rule''s methods must be among these. Default: any.'
                      type: array
                      items:
                        type: string
                      nullable: true
                    paths:
                      description: 'An HTTP rule''s paths must be within these. Default: any.'
                      type: array
                      items:
                        type: string
                      nullable: true
                    commands:
                      description: 'An SSH rule''s commands must be among these, as written. Default: any.'
                      type: array
                      items:
                        type: string
                      nullable: true
              requiredFlows:
                description: Flows that no policy can turn off. A built-in one needs only its name.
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
              trustedHosts:
                description: Under requiredFlows, the only hosts whose rules may be trusted or accept untrusted.
                type: array
                items:
                  type: string
              requiredSignals:
                description: Signals that no policy can turn off.
                type: array
                items:
                  enum:
                  - remoteContent
                  - secrets
                  - sensitiveValues
                  type: string
              requiredBudget:
                description: Each policy's budget is at most this.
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
              requiredBudgets:
                description: Each policy has these budgets, or lower ones.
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
              requiredApprovals:
                description: Who must answer each policy's held actions.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  approvers:
                    description: Who may answer. A policy can only list fewer of them.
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
                    description: 'The fewest distinct people who must approve. Default: 1.'
                    type: integer
                    minimum: 1
                    maximum: 10
                  excludePrincipal:
                    description: The task's own principal may never approve.
                    type: boolean
                nullable: true
          status:
            type: object
            description: Set by the operator.
            properties:
              observedGeneration:
                type: integer
                description: The generation that this status describes.
              stopped:
                type: integer
                description: How many policies the ceiling stops.
              restricted:
                type: integer
                description: How many policies it narrows.
              stoppedPolicies:
                type: array
                description: Policies whose pods it denies everything.
                items:
                  type: object
                  properties:
                    policy:
                      type: string
                      description: Its namespace and name.
                    message:
                      type: string
                      description: What exceeds the ceiling.
              restrictedPolicies:
                type: array
                description: Policies that it narrows.
                items:
                  type: string
