apiVersion: kube-pbs.io/v1alpha1
kind: PbsServer
metadata:
  name: pbs
spec:
  defaultQueue: batch
  submitHosts: [n1]
  # The first template that selects a Node applies, and a new machine joins by itself.
  nodeTemplates:
    - name: infiniband
      selector:
        matchLabels: {example.org/fabric: infiniband}
      properties: [ib]
      reservedCores: 1
      reservedMemory: 1gb
    - name: others
