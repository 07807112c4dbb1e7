say() { printf '\n# %s\n' "$1"; }
show() { printf '$ %s\n' "$1"; eval "$1"; }
await() { kubectl wait --timeout=60s "$@" >/dev/null; }

say "Nodes and queues are Kubernetes resources."
show "kubectl apply -f queue.yaml"
await --for=condition=Ready pbsqueue/short
show "kubectl get pbsnodes,pbsqueues"

say "So is a job. It runs as a process on the host, with no pod and no image."
show "kubectl apply -f hello.yaml"
await --for=condition=Ready pbsjob/hello
show "kube-pbs logs hello"

say "nodes=2:ppn=2 holds two cores on each of two nodes."
show "kubectl apply -f two-nodes.yaml"
await --for=jsonpath='{.status.attempts}'=1 pbsjob/two-nodes
show "qstat -n"
show "pbsnodes | grep -E '^n|jobs ='"

say "The kernel confirms the CPUs that the script was pinned to."
show "kube-pbs logs -f two-nodes"

say "Old qsub scripts work as they are. An array is one object."
show "qsub -q short sweep.pbs"
await --for=condition=Ready pbsjob --all --namespace kube-pbs
show "tail sweep.o*-[1-3]"
show "kubectl get pbsjobs -A -o wide"

say "To try it yourself: kube-pbs sandbox"
