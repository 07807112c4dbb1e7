# Two cores on each of two nodes. An old script pastes in: its #PBS lines count.
apiVersion: kube-pbs.io/v1alpha1
kind: PbsJob
metadata:
  name: two-nodes
spec:
  script: |
    #!/bin/sh
    #PBS -l nodes=2:ppn=2,mem=256mb,walltime=00:01:00
    echo "Node file:" $(cat "$PBS_NODEFILE")
    grep Cpus_allowed_list /proc/self/status
    sleep 3
