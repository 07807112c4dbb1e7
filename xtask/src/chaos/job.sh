# Usage: bash job.sh TAG TENTHS CODE EXTRA [ROLE RUN]
# Every job of the chaos run. It lives for TENTHS of a second, exits with CODE, and keeps its own
# record. EXTRA is `daemon` to leave a process behind, or `tasks` to run one on each of its nodes.
tag=$1 tenths=$2 code=$3 extra=$4 role=${5:-script} run=${6:-$$-$EPOCHREALTIME}
while read -r key value; do [[ $key == Cpus_allowed_list: ]] && cpus=$value; done < /proc/self/status
node=${KUBE_PBS_SOCKET%/*}
note() {
    echo "$EPOCHREALTIME $tag ${PBS_ARRAYID:-0} $run $role $$ ${node##*/} $cpus $1" >> "${0%/*}/records"
}
mapfile -t hosts < "$PBS_NODEFILE"
printf -v hosts %s, "${hosts[@]}"
note "on=$hosts"

# Of an array that is to fail, every third element does.
((PBS_ARRAYID % 3)) && code=0
case $extra in
    daemon) setsid bash "$0" "$tag" 36000 0 - daemon "$run" & ;;
    tasks) pbsdsh -u bash "$0" "$tag" "$tenths" 0 - task "$run" || code=99; tenths=0 ;;
esac
((tenths)) && exec {never}<> <(:)
for ((; tenths > 0; tenths--)); do
    read -rt 0.1 -u "$never"
    note alive
done
note "exit=$code"
exit "$code"
