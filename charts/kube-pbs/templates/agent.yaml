apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-pbs-agent
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: agent}
  updateStrategy:
    # Jobs run on without their agent; its node only starts nothing for a few seconds.
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kube-pbs, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: kube-pbs-agent
      automountServiceAccountToken: false
      priorityClassName: kube-pbs
      hostPID: true
      hostIPC: true
      hostNetwork: true
      {{- include "kube-pbs.placement" (list . .Values.agent) | nindent 6 }}
      containers:
        - name: agent
          {{- include "kube-pbs.image" . | nindent 10 }}
          args:
            - agent
            - --operator=$(KUBE_PBS_OPERATOR_SERVICE_HOST)
            - --ca-file=/credentials/ca.crt
            - --token-file=/credentials/token
            - {{ printf "--state-dir=%s" .Values.agent.stateDir | quote }}
            - {{ printf "--link-dir=%s" .Values.agent.linkDir | quote }}
            - {{ printf "--kubelet-dir=%s" .Values.agent.kubeletDir | quote }}
            - --ready-port={{ .Values.agent.readyPort }}
          readinessProbe: {tcpSocket: {host: 127.0.0.1, port: {{ .Values.agent.readyPort }}}, periodSeconds: 2}
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
      volumes:
        - name: credentials
          projected:
            defaultMode: 0400
            sources:
              # Good only for proving this node to the operator; the API server does not take it.
              - serviceAccountToken: {path: token, audience: operator.kube-pbs.io}
              # The operator publishes this when it first starts.
              - configMap: {name: kube-pbs-ca}
