apiVersion: v1
kind: ServiceAccount
metadata: {name: kube-pbs-operator, namespace: {{ .Release.Namespace | quote }}}
---
# Agents have no rights. The account only lets them prove their node to the operator.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kube-pbs-agent, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: kube-pbs-operator}
rules:
  - apiGroups: [kube-pbs.io]
    resources: [pbsjobs, pbsnodes, pbsqueues, pbsreservations, pbsservers]
    verbs: [get, list, watch]
  - apiGroups: [kube-pbs.io]
    resources: [pbsjobs/status, pbsnodes/status, pbsqueues/status, pbsreservations/status, pbsservers/status]
    verbs: [update, patch]
  # For nodes that join, and for qmgr.
  - apiGroups: [kube-pbs.io]
    resources: [pbsnodes, pbsqueues, pbsreservations]
    verbs: [create, patch, delete]
  - apiGroups: [kube-pbs.io]
    resources: [pbsservers]
    verbs: [create, patch]
  - apiGroups: [kube-pbs.io]
    resources: [pbssessions]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [list, watch]
  # To taint dedicated nodes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [kube-pbs]
    verbs: [get, list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: kube-pbs-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kube-pbs-operator}
subjects: [{kind: ServiceAccount, name: kube-pbs-operator, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kube-pbs-operator, namespace: {{ .Release.Namespace | quote }}}
rules:
  - apiGroups: [kube-pbs.io]
    resources: [pbsjobs]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-pbs-ledger, kube-pbs-ca, kube-pbs-usage]
    verbs: [get, update, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kube-pbs-ca, kube-pbs-signing-key]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kube-pbs-operator, namespace: {{ .Release.Namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kube-pbs-operator}
subjects: [{kind: ServiceAccount, name: kube-pbs-operator, namespace: {{ .Release.Namespace | quote }}}]
