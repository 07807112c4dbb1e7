# For the ballast pods, which the operator makes: idle pods that request what the jobs hold.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kube-pbs-ballast
value: 1000000000
preemptionPolicy: Never
description: Ballast of kube-pbs, which displaces no pod and is displaced only by the system's.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-pbs-ballast
  namespace: {{ .Release.Namespace }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
---
# No ballast can be evicted, so a drain waits until the operator deletes it after the last job.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kube-pbs-ballast
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: ballast}
  minAvailable: 1000000
