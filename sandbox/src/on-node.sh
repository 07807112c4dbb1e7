#!/bin/bash
# Usage: on-node NODE SCRIPT
# Runs a shell script as root on a node of the sandbox.
node=$KUBE_PBS_SANDBOX/private/$1
. "$node/settings" || exit
if [ ! -e "$node/disk" ]; then
    first=$(pgrep --parent "$(cat "$node.pid")")
    exec nsenter --all --target "$first" --wd=/ env -u KUBE_PBS_SOCKET sh -ec "$2"
fi
# The machine reads the script, the length of the input and the input, and ends with the exit status.
input=$(mktemp --tmpdir="$node")
[ -t 0 ] || cat > "$input"
exec 3<> "/dev/tcp/$ADDRESS/2222" || exit
{ printf %s "$2" | base64 -w0; echo " $(stat -c %s "$input")"; cat "$input"; } >&3
rm "$input"
output=$(cat <&3)
printf %s "${output%exit *}"
exit "${output##*exit }"
