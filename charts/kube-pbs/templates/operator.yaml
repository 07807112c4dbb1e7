apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kube-pbs
value: 1000000000
description: The kube-pbs operator and node agents.
---
apiVersion: v1
kind: Service
metadata:
  name: kube-pbs-operator
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: operator}
spec:
  selector: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: operator}
  ports:
    - {name: grpc, port: 15001}
    - {name: tunnel, port: 15002}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-pbs-operator
  namespace: {{ .Release.Namespace }}
spec:
  # `helm upgrade --reuse-values` does not bring a value that the installed release lacks.
  replicas: {{ dig "replicas" 2 .Values.operator }}
  # A standby is ready, and passes callers on to the leader, so an old pod goes only when one can take over.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: operator}
    spec:
      serviceAccountName: kube-pbs-operator
      priorityClassName: kube-pbs
      {{- include "kube-pbs.placement" (list . .Values.operator) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: operator}
      containers:
        - name: operator
          {{- include "kube-pbs.image" . | nindent 10 }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - --identity=$(POD_NAME)
            - --address=$(POD_IP)
            - --ballast-image={{ include "kube-pbs.imageName" . }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with .Values.accounting }}
            {{- if .secretName }}
            - name: KUBE_PBS_DATABASE_URL
              valueFrom: {secretKeyRef: {name: {{ quote .secretName }}, key: {{ quote .urlKey }}}}
            - name: KUBE_PBS_DATABASE_CA
              valueFrom: {secretKeyRef: {name: {{ quote .secretName }}, key: ca.crt, optional: true}}
            {{- end }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 15001}
            - {name: tunnel, containerPort: 15002}
            - {name: probes, containerPort: 15000}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 3}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
          resources: {{ toJson .Values.operator.resources }}
          {{- include "kube-pbs.unprivileged" . | nindent 10 }}
