# Every replica of the operator serves the leader's metrics. Each rule takes their `max` or `min`,
# so it fires once, and keeps counting when a replica is replaced.
groups:
  - name: kube-pbs
    rules:
      - alert: KubePbsNodeDown
        expr: max by (node) (kube_pbs_node_up) == 0 unless on (node) kube_pbs_node_offline == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is down; `pbsnodes {{ $labels.node }}` says why."

      - alert: KubePbsNodeOverloaded
        expr: max by (node) (kube_pbs_node_load1) > max by (node) (kube_pbs_node_cpus)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} has a load of {{ printf "%.1f" $value }}, more than it has CPUs.'

      - alert: KubePbsNodeHot
        expr: max by (node) (kube_pbs_node_cpu_temperature_celsius) > 85
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'A CPU of {{ $labels.node }} is at {{ printf "%.0f" $value }} °C.'

      - alert: KubePbsStorageFull
        expr: >-
          max by (node) (kube_pbs_node_scratch_used_ratio) > 0.85
          or max by (path) (kube_pbs_shared_storage_used_ratio) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.node }}The scratch disk of {{ . }}{{ else }}{{ $labels.path }}{{ end }}
            is {{ humanizePercentage $value }} full.

      - alert: KubePbsFenceLost
        expr: max by (node) (kube_pbs_node_fenced) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} can run on the cores of jobs; its Fenced condition says why."

      - alert: KubePbsSchedulerStalled
        expr: absent(kube_pbs_scheduling_enabled) or max(kube_pbs_unstored_start_seconds) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No operator answers, or it cannot store the starts of jobs; run `kube-pbs doctor`."

      # Jobs that wait for a limit, a hold or what no node has are meant to.
      - alert: KubePbsJobsWaitWhileCoresIdle
        expr: >-
          min by (queue) (kube_pbs_waiting_smallest_cores{reason=~"Resources|Behind|Claiming|QueueStopped|SchedulingOff"})
          <= scalar(min(kube_pbs_idle_cores))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Jobs wait in {{ $labels.queue }} though enough cores are idle; `qstat -f` says why."
