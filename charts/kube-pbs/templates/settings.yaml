{{- if kindIs "map" .Values.server }}
---
apiVersion: kube-pbs.io/v1alpha1
kind: PbsServer
metadata:
  name: pbs
  # Without it, every node would join and no access list would hold.
  annotations: {helm.sh/resource-policy: keep}
spec: {{ toJson .Values.server }}
{{- end }}
{{- range $name, $spec := .Values.queues }}
{{- if kindIs "map" $spec }}
---
apiVersion: kube-pbs.io/v1alpha1
kind: PbsQueue
metadata:
  name: {{ quote $name }}
spec: {{ toJson $spec }}
{{- end }}
{{- end }}
{{- range $name, $spec := .Values.reservations }}
{{- if kindIs "map" $spec }}
---
apiVersion: kube-pbs.io/v1alpha1
kind: PbsReservation
metadata:
  name: {{ quote $name }}
spec: {{ toJson $spec }}
{{- end }}
{{- end }}
