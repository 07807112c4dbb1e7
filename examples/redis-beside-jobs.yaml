# A service and a stream of jobs on the same nodes. Jobs get the cores that Redis has not requested.
# Scale it, and watch cores change hands: kubectl scale deployment redis --replicas=3; pbsnodes
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      containers:
        - name: redis
          image: redis:7
          resources:
            requests: {cpu: 500m, memory: 256Mi}
---
apiVersion: kube-pbs.io/v1alpha1
kind: PbsQueue
metadata:
  name: spare
spec:
  # Its jobs are ended and queued again when a pod needs their room.
  scavenger: true
---
apiVersion: kube-pbs.io/v1alpha1
kind: PbsJob
metadata:
  name: stream
spec:
  queue: spare
  array: 1-1000
  script: |
    head -c 1000000000 /dev/urandom | sha256sum
