image:
  # Build it with `cargo xtask image`, and push it to a registry that the nodes can reach.
  repository: localhost/kube-pbs
  # Defaults to the chart's appVersion.
  tag: ""
  # For the operator and the agents. Ballast pods use the image that the agent has pulled.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The spec of the PbsServer; see `kubectl explain pbsserver.spec`. Set it to null to leave it to Git.
server:
  defaultQueue: batch

# The specs of PbsQueues, by name. Set `batch` to null to leave it to Git.
queues:
  batch:
    enabled: true

# The specs of PbsReservations, by name.
reservations: {}

# Who may use the batch system through Kubernetes. Users of a submit host need no entry.
#   - name: physics
#     subjects: [{kind: Group, name: physics}]
#     role: user              # or operator, or manager
#     namespaces: [physics]   # where they may apply jobs
#     unixUsers: [alice]      # accounts that they may run as, besides those namespaces' guests
access: []

accounting:
  # A Secret in this namespace with a PostgreSQL URL, and perhaps a ca.crt. Without one, records
  # last only as long as their jobs.
  secretName: ""
  urlKey: url

# For Prometheus and Grafana; see docs/monitoring.md.
monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  grafanaDashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}

operator:
  # One leads, and the others stand by; see docs/faults.md.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []

agent:
  # Jobs run outside the agent's pod, and count against none of this.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # Where the privileged agent runs; by default on every untainted Linux node. Select the same Nodes in
  # server.nodeTemplates, or the others wait for an agent for ever.
  nodeSelector: {}
  tolerations: []
  # On each host: a new or empty local directory that allows execution, for job records, guests' files and
  # the binary. After a change, an agent starts only once `kube-pbs clean-host --state-dir OLD` has run there.
  stateDir: /var/lib/kube-pbs
  # On each host: where qsub and the other commands are linked. Files of others are left alone.
  linkDir: /usr/local/bin
  # On each host: the kubelet's directory, which tells whether it has the static CPU manager.
  kubeletDir: /var/lib/kubelet
  # On each host's loopback: open while the agent is connected to the operator.
  readyPort: 15003
