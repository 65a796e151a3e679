# values.schema.json describes each value.
image:
  repository: outgate
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

vault:
  address: ""
  ca: ""

otlp:
  url: ""
  ca: ""

capture: init
probeSources: []
upstreamCA: ""
upstreamProxy: ""
upstreamProxyLogin: ""
noProxy: []
clusterDomain: cluster.local
lease: 15m

sidecar:
  image: ""
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {cpu: "1", memory: 512Mi}

node:
  namespace: kube-system
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical

operator:
  replicas: 2
  resync: 15s
  certificateLifetime: 30d
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

review:
  database:
    secret: ""
    key: url
  replicas: 2
  storage:
    size: 10Gi
    className: ""
    existingClaim: ""
  secrets: []
  users: []
  url: ""
  defaultChannel: ""
  bodyRetention: ""
  channels: []
  people: []
  oidc: {}
  audit: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

certManager:
  enabled: false
  issuerRef: {}

networkPolicy:
  namespaces: []
  dns: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
  internetPorts: [443]
  egress: []
  ingress: []

monitoring:
  enabled: false
  labels: {}
  runbookUrl: ""
