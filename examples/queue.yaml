# A queue for short jobs, which are considered before those of `batch`: qsub -q short
apiVersion: kube-pbs.io/v1alpha1
kind: PbsQueue
metadata:
  name: short
spec:
  priority: 10
  resourcesDefault: {walltime: "00:10:00"}
  resourcesMax: {walltime: "01:00:00", nodect: 2}
