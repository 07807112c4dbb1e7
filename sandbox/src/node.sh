# Usage: node.sh DIRECTORY
# The first process of a node of the sandbox, or in a virtual machine a service of its systemd.
# DIRECTORY has the node's settings, its programs and the image.
set -eu
here=$1
. "$here/settings"

if [ -d /run/systemd/system ] && [ $$ != 1 ]; then
    driver=systemd
    cni=/usr/lib/cni
    link=$(ip -o link | awk -F': ' '$2 != "lo" { print $2; exit }')
    # Runs the commands of `on-node`. Only the sandbox's own network reaches it.
    cat > /run/on-node.sh <<'END'
read -r script length
head -c "$length" | sh -ec "$(echo "$script" | base64 -d)" 2>&1
echo "exit $?"
END
    systemd-run --quiet --unit=on-node systemd-socket-activate --listen=2222 --accept --inetd /bin/sh /run/on-node.sh
else
    driver=cgroupfs
    cni=$TOOLS/usr/lib/cni
    link=eth0
    ip link add eth0 type veth peer name "$NAME" netns /proc/self/fd/9
    nsenter --net=/proc/self/fd/9 ip link set "$NAME" master sandbox up
    exec 9<&-

    # Mounted afresh, each hierarchy begins at this node's own cgroup.
    hierarchies=$(awk '$3 == "cgroup" { sub(/^rw,(no[a-z]*,|relatime,)*/, "", $4); print $2 "=" $4 }' /proc/mounts)
    links=$(find /sys/fs/cgroup -maxdepth 1 -type l -printf '%p=%l\n')
    umount --recursive --lazy /sys/fs/cgroup
    mount -t tmpfs cgroups /sys/fs/cgroup
    for entry in $hierarchies; do
        mkdir -p "${entry%%=*}"
        mount -t cgroup -o "${entry#*=}" cgroup "${entry%%=*}"
    done
    for entry in $links; do ln -s "${entry#*=}" "${entry%%=*}"; done

    # All that Kubernetes and kube-pbs write on a host stays in the node's directory.
    mkdir -p "$here/etc" "$here/etc.work" "$here/var" "$here/links"
    mount -t overlay -o "lowerdir=/etc,upperdir=$here/etc,workdir=$here/etc.work" overlay /etc
    mount -t tmpfs -o mode=755 run /run
    mount -t tmpfs log /var/log
    mkdir /run/kube-pbs
    mount --bind "$SOCKETS" /run/kube-pbs
    # Only the sandbox, the directory that it was started in and the cache of programs are the same on every node.
    mkdir -m 1777 "$here/tmp"
    for shared in "$SANDBOX" "$SHARED" "${TOOLS%/*}"; do
        case $shared in /tmp/*) mkdir -p "$here$shared"; mount --bind "$shared" "$here$shared" ;; esac
    done
    mount --rbind "$here/tmp" /tmp
    mount -t tmpfs shm /dev/shm
    mount --bind "$here/var" /var/lib
    mount --bind "$here/links" /usr/local/bin
    # The kubelet would change these for the whole machine, unless they read as it wants them.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" > "/run/$(basename "${setting%=*}")"
        mount --bind "/run/$(basename "${setting%=*}")" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /
fi

echo "$NAME" > /proc/sys/kernel/hostname
printf '127.0.0.1 localhost\n%s\n' "$HOSTS" > /etc/hosts
: > /run/resolv.conf
ip link set lo up
ip address add "$ADDRESS/24" dev "$link"
ip link set "$link" up
ip route add default via "$GATEWAY"
echo 1 > /proc/sys/net/ipv4/ip_forward

mkdir -p /run/cni.d
cat > /run/cni.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "$PODS", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat > /run/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$IMAGE"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
disable_apparmor = true
cni = {bin_dir = "$cni", conf_dir = "/run/cni.d"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = $([ $driver = systemd ] && echo true || echo false)}
END
cat > /run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: $driver
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 10Mi}
resolvConf: /run/resolv.conf
volumePluginDir: /var/lib/kubelet/plugins-volume
runtimeRequestTimeout: 10m
authentication: {x509: {clientCAFile: $here/apiserver-client.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
END

cd "$here"
forever() { while :; do "$@" || true; sleep 1; done; }
forever containerd --config /run/containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
ctr --timeout 10m --namespace k8s.io images import image.tar
forever ./kubelet --config /run/kubelet.yaml --kubeconfig kubelet.kubeconfig --node-ip "$ADDRESS" &
forever ./kube-proxy --kubeconfig kube-proxy.kubeconfig --proxy-mode nftables --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 &
wait
