apiVersion: kube-pbs.io/v1alpha1
kind: PbsQueue
metadata:
  name: batch
spec:
  resourcesMax: {walltime: "168:00:00"}
---
apiVersion: kube-pbs.io/v1alpha1
kind: PbsQueue
metadata:
  name: debug
spec:
  priority: 100
  maxRunning: 4
  resourcesMax: {walltime: "00:30:00", nodect: 2, procct: 64}
