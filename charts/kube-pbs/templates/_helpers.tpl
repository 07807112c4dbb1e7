{{/* There is one batch system per cluster, so names do not depend on the release. */}}

{{- define "kube-pbs.imageName" -}}
{{ .Values.image.repository }}:{{ default .Chart.AppVersion .Values.image.tag }}
{{- end }}

{{- define "kube-pbs.image" -}}
image: {{ include "kube-pbs.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kube-pbs.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes the chart's context and the values of `operator` or `agent`. */}}
{{- define "kube-pbs.placement" -}}
{{- $part := index . 1 -}}
imagePullSecrets: {{ toJson (index . 0).Values.image.pullSecrets }}
nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") $part.nodeSelector) }}
tolerations: {{ toJson (append $part.tolerations (dict "key" "kube-pbs.io/dedicated" "operator" "Exists")) }}
{{- end }}
