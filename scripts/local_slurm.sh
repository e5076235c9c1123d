#!/usr/bin/env bash
# Runs a command beside a one-node SLURM on loopback, which lives in a scratch folder and ends with the command.
# It needs Debian's slurmctld, slurmd, slurm-client and munge. Partition "urgent" pre-empts the default one.
#
#   scripts/local_slurm.sh sinfo
set -euo pipefail
PATH=$PATH:/usr/sbin

root=$(mktemp -d)
daemons=()
stop() {
    scancel --me --signal=KILL --full 2>/dev/null || true
    scancel --me 2>/dev/null || true
    for _ in {1..20}; do [ -n "$(squeue --noheader 2>/dev/null)" ] && sleep 0.5 || break; done
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$root"
}
export SLURM_CONF=$root/slurm.conf
trap stop EXIT

chmod 755 "$root"
mkdir "$root/state" "$root/spool"
read -r control_port node_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(one.getsockname()[1] for one in sockets))')
host=$(hostname -s)
cat > "$SLURM_CONF" <<EOF
ClusterName=local
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$control_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
# A requeued job waits for its old credential to expire, by default for two minutes.
AuthInfo=socket=$root/munge.socket,cred_expire=10
StateSaveLocation=$root/state
SlurmdSpoolDir=$root/spool
SlurmctldPidFile=$root/slurmctld.pid
SlurmdPidFile=$root/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
EOF

mungekey --create --keyfile "$root/munge.key"
munged --foreground --force --key-file "$root/munge.key" --socket "$root/munge.socket" \
    --pid-file "$root/munge.pid" --seed-file "$root/munge.seed" > "$root/munge.log" 2>&1 &
daemons+=($!)
for _ in {1..50}; do [ -S "$root/munge.socket" ] && break || sleep 0.1; done
for daemon in slurmctld slurmd; do
    $daemon -D > "$root/$daemon.log" 2>&1 &
    daemons+=($!)
done
for _ in {1..30}; do
    if [ "$(sinfo --noheader --partition=main --format=%T 2>/dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail -n 20 "$root"/*.log >&2
echo "SLURM did not start." >&2
exit 1
