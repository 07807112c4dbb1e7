apiVersion: v2
name: kube-pbs
description: A Torque-compatible batch system whose jobs are pinned processes on the hosts
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
