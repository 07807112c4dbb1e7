# Bind these three with a ClusterRoleBinding. None of them can read a PbsJob, since that would
# reach the scripts and variables of everyone's qsub jobs.
{{- range $role := list "user" "operator" "manager" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-pbs:{{ $role }}
rules:
  - apiGroups: [kube-pbs.io]
    resources: [pbsnodes, pbsqueues, pbsreservations, pbsservers]
    verbs: [get, list, watch]
  - apiGroups: [kube-pbs.io]
    resources: [unixusers]
    resourceNames: [guest]
    verbs: [use]
  # The commands, from a kubeconfig.
  - apiGroups: [kube-pbs.io]
    resources: [pbssessions]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-pbs-ca]
    verbs: [get]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["kube-pbs-operator:tunnel"]
    verbs: [get]
  {{- if ne $role "user" }}
  - apiGroups: [kube-pbs.io]
    resources: [pbsservers]
    verbs: [operate]
  - apiGroups: [kube-pbs.io]
    resources: [pbsnodes, pbsqueues]
    verbs: [update, patch]
  {{- end }}
  {{- if eq $role "manager" }}
  - apiGroups: [kube-pbs.io]
    resources: [pbsnodes, pbsqueues, pbsreservations, pbsservers]
    verbs: [create, update, patch, delete, manage]
  {{- end }}
{{- end }}
---
# Bind this one with a RoleBinding, in each namespace where someone may apply jobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-pbs:jobs
rules:
  - apiGroups: [kube-pbs.io]
    resources: [pbsjobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [get, list, watch]
{{- range $grant := .Values.access }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-pbs:role:{{ $grant.name }}:{{ default "user" $grant.role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kube-pbs:{{ default "user" $grant.role }}"}
subjects: {{ toJson $grant.subjects }}
{{- range $grant.namespaces }}
{{- if eq . $.Release.Namespace }}
{{- fail (printf "access %s: the namespace %s holds everyone's qsub jobs; name another" $grant.name .) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kube-pbs:jobs:{{ $grant.name }}
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kube-pbs:jobs"}
subjects: {{ toJson $grant.subjects }}
{{- end }}
{{- with $grant.unixUsers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-pbs:unix-users:{{ $grant.name }}
rules:
  - apiGroups: [kube-pbs.io]
    resources: [unixusers]
    resourceNames: {{ toJson . }}
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-pbs:unix-users:{{ $grant.name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kube-pbs:unix-users:{{ $grant.name }}"}
subjects: {{ toJson $grant.subjects }}
{{- end }}
{{- end }}
