# Usage: build.sh DIRECTORY
# Makes a Debian system with systemd and cgroup v2 that can be a node of the sandbox.
# DIRECTORY holds the unpacked debootstrap, and gets `disk`, `kernel` and `initrd`.
set -eu
cd "$1"
test ! -e initrd || exit 0
echo "Building the virtual machine in $1, once." >&2
rm -rf root
DEBOOTSTRAP_DIR=$PWD/usr/share/debootstrap unshare --mount usr/sbin/debootstrap --variant=minbase \
    --include=systemd-sysv,dbus,udev,linux-image-cloud-amd64,initramfs-tools,containerd,runc,containernetworking-plugins,nftables,iproute2,procps \
    trixie root > debootstrap.log
rm -rf root/var/cache/apt/archives root/etc/systemd/system/multi-user.target.wants/containerd.service

# The second disk is the node's directory, and its node.sh does the rest.
cat > root/etc/systemd/system/sandbox-node.service <<'UNIT'
[Unit]
After=systemd-udev-settle.service dbus.service
Wants=systemd-udev-settle.service dbus.service
[Service]
ExecStart=/bin/sh -c 'mount /dev/vdb /mnt && exec sh /mnt/node.sh /mnt'
StandardOutput=journal+console
UNIT
ln -s ../sandbox-node.service root/etc/systemd/system/multi-user.target.wants/
mke2fs -q -F -t ext4 -d root disk 6G
cp root/boot/vmlinuz-* kernel
cp root/boot/initrd.img-* initrd
rm -rf root
