# The smallest job. It runs as its namespace's guest; `kube-pbs logs hello` shows its output.
apiVersion: kube-pbs.io/v1alpha1
kind: PbsJob
metadata:
  name: hello
spec:
  script: |
    echo "Hello from job $PBS_JOBID on $HOSTNAME"
