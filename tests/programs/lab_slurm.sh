#!/bin/bash
# usage: lab_slurm.sh FOLDER COMMAND...
# Runs COMMAND in an allocation of a throw-away Slurm cluster with the nodes n1 and n2. Start it as
# root in new network and host name spaces, so that the daemons can listen on loopback alone.
set -eu
folder=$1
shift
for tool in slurmctld slurmd salloc; do
    command -v $tool >/dev/null || { echo "install slurmctld, slurmd and slurm-client" >&2; exit 1; }
done
hostname localhost
ip link set lo up
# Without any other address, glibc's resolver answers nothing that is asked with AI_ADDRCONFIG.
ip address add 127.0.0.2/8 dev lo

export SLURM_CONF=$folder/slurm.conf
mkdir "$folder"/{state,n1,n2}
cat >"$SLURM_CONF" <<END
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmdSpoolDir=$folder/%n
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002
PartitionName=lab Nodes=n[1-2] Default=YES
END

trap 'jobs -p | xargs -r kill; wait' EXIT
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
for _ in {1..60}; do
    [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]] && break
    sleep 1
done
salloc --nodes=2 --immediate=60 "$@"
