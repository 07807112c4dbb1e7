# Helm installs crds/ once and never touches it again. That lets the first install create queues
# and an uninstall keep every job, and leaves the upgrade of the definitions to this hook.
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-pbs-definitions
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-pbs-definitions
  annotations: {{ toJson $hook }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      {{- range $path, $_ := .Files.Glob "crds/*.yaml" }}
      - {{ base $path | trimSuffix ".yaml" }}.kube-pbs.io
      {{- end }}
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-pbs-definitions
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kube-pbs-definitions}
subjects: [{kind: ServiceAccount, name: kube-pbs-definitions, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: kube-pbs-definitions
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson (merge (dict "helm.sh/hook-weight" "1") $hook) }}
spec:
  backoffLimit: 4
  template:
    spec:
      serviceAccountName: kube-pbs-definitions
      restartPolicy: Never
      {{- include "kube-pbs.placement" (list . .Values.operator) | nindent 6 }}
      containers:
        - name: apply
          {{- include "kube-pbs.image" . | nindent 10 }}
          args: [apply-definitions]
          {{- include "kube-pbs.unprivileged" . | nindent 10 }}
