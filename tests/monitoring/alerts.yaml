# For `promtool test rules`. The rules are put beside it, as the chart renders them.
rule_files: [rules.json]
tests:
  - interval: 1m
    input_series:
      # The replica that is scraped changes halfway.
      - {series: 'kube_pbs_node_up{node="dead", pod="a"}', values: 0 0 0 stale}
      - {series: 'kube_pbs_node_up{node="dead", pod="b"}', values: _ _ 0x10}
      - {series: 'kube_pbs_node_offline{node="dead"}', values: 0x10}
      - {series: 'kube_pbs_node_up{node="in-repair"}', values: 0x10}
      - {series: 'kube_pbs_node_offline{node="in-repair"}', values: 1x10}
      - {series: 'kube_pbs_node_up{node="rebooted"}', values: 1 0 0 0 1x6}
    alert_rule_test:
      - {alertname: KubePbsNodeDown, eval_time: 4m}
      - alertname: KubePbsNodeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: dead, severity: warning}
            exp_annotations: {summary: "dead is down; `pbsnodes dead` says why."}

  - interval: 1m
    input_series:
      - {series: 'kube_pbs_node_load1{node="over"}', values: 8.5x20}
      - {series: 'kube_pbs_node_cpus{node="over"}', values: 8x20}
      - {series: 'kube_pbs_node_load1{node="full"}', values: 64x20}
      - {series: 'kube_pbs_node_cpus{node="full"}', values: 64x20}
    alert_rule_test:
      - {alertname: KubePbsNodeOverloaded, eval_time: 14m}
      - alertname: KubePbsNodeOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: over, severity: warning}
            exp_annotations: {summary: "over has a load of 8.5, more than it has CPUs."}

  - interval: 1m
    input_series:
      - {series: 'kube_pbs_node_cpu_temperature_celsius{node="hot"}', values: 86x5}
      - {series: 'kube_pbs_node_cpu_temperature_celsius{node="warm"}', values: 85x5}
      - {series: 'kube_pbs_node_fenced{node="open"}', values: 0x5}
      - {series: 'kube_pbs_node_fenced{node="closed"}', values: 1x5}
      - {series: 'kube_pbs_node_scratch_used_ratio{node="full"}', values: 0.86x5}
      - {series: 'kube_pbs_node_scratch_used_ratio{node="roomy"}', values: 0.85x5}
      - {series: 'kube_pbs_shared_storage_used_ratio{path="/home"}', values: 0.9x5}
      - {series: 'kube_pbs_shared_storage_used_ratio{path="/apps"}', values: 0.85x5}
    alert_rule_test:
      - alertname: KubePbsNodeHot
        eval_time: 2m
        exp_alerts:
          - exp_labels: {node: hot, severity: critical}
            exp_annotations: {summary: A CPU of hot is at 86 °C.}
      - alertname: KubePbsFenceLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {node: open, severity: warning}
            exp_annotations:
              summary: Pods on open can run on the cores of jobs; its Fenced condition says why.
      - alertname: KubePbsStorageFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: full, severity: warning}
            exp_annotations: {summary: The scratch disk of full is 86% full.}
          - exp_labels: {path: /home, severity: warning}
            exp_annotations: {summary: /home is 90% full.}

  # All is well, then a start cannot be stored, then all is well, then no operator answers.
  - interval: 1m
    input_series:
      - {series: kube_pbs_scheduling_enabled, values: 1x29 stale}
      - {series: kube_pbs_unstored_start_seconds, values: 1x9 61+60x9 0x9 stale}
    alert_rule_test:
      - {alertname: KubePbsSchedulerStalled, eval_time: 14m}
      - alertname: KubePbsSchedulerStalled
        eval_time: 15m
        exp_alerts: &stalled
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No operator answers, or it cannot store the starts of jobs; run `kube-pbs doctor`.
      - {alertname: KubePbsSchedulerStalled, eval_time: 34m}
      - {alertname: KubePbsSchedulerStalled, eval_time: 35m, exp_alerts: *stalled}

  - interval: 1m
    input_series:
      - {series: kube_pbs_idle_cores, values: 16x30}
      - {series: 'kube_pbs_waiting_smallest_cores{queue="stopped", reason="QueueStopped"}', values: 16x30}
      - {series: 'kube_pbs_waiting_smallest_cores{queue="wide", reason="Resources"}', values: 17x30}
      - {series: 'kube_pbs_waiting_smallest_cores{queue="capped", reason="QueueLimit"}', values: 1x30}
    alert_rule_test:
      - {alertname: KubePbsJobsWaitWhileCoresIdle, eval_time: 29m}
      - alertname: KubePbsJobsWaitWhileCoresIdle
        eval_time: 30m
        exp_alerts:
          - exp_labels: {queue: stopped, severity: info}
            exp_annotations:
              summary: Jobs wait in stopped though enough cores are idle; `qstat -f` says why.
