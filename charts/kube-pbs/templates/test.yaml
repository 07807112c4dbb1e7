# `helm test` runs a job as this namespace's guest, with the rights of any user.
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" "kube-pbs-test" "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-pbs-test
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-pbs-test
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kube-pbs:user"}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kube-pbs-test
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kube-pbs:jobs"}
subjects: {{ toJson $subjects }}
---
apiVersion: v1
kind: Pod
metadata:
  name: kube-pbs-test
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson (merge (dict "helm.sh/hook-weight" "1") $hook) }}
spec:
  serviceAccountName: kube-pbs-test
  restartPolicy: Never
  {{- include "kube-pbs.placement" (list . .Values.operator) | nindent 2 }}
  containers:
    - name: qsub
      {{- include "kube-pbs.image" . | nindent 6 }}
      args: [qsub, -N, helm-test, -W, block=true, -l, walltime=60, --, /bin/sh, -c, "echo hello from $HOSTNAME"]
      env:
        - {name: KUBE_PBS_NAMESPACE, value: {{ quote .Release.Namespace }}}
      {{- include "kube-pbs.unprivileged" . | nindent 6 }}
