# A PbsNode is needed here only for what sets one machine apart from its template.
apiVersion: kube-pbs.io/v1alpha1
kind: PbsNode
metadata:
  name: n1
spec:
  properties: [licensed]
  np: 2
