#!/bin/busybox sh
# Process 1 of the guest: makes the Soft-RoCE devices, runs /job in the host's files, powers off.
set -e
/bin/busybox --install -s /bin
{ read -r mtu; read -r netem; } </cable

host() { chroot /host /usr/bin/env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"; }
port() { echo "/dev/$(grep -lx "$1" /sys/class/virtio-ports/*/name | cut -d/ -f5)"; }

mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
for dir in dev proc sys; do mount --bind /$dir /host/$dir; done
mkdir -p /dev/shm /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
for dir in /scratch /host/run /host/dev/shm; do mount -t tmpfs tmpfs $dir; done
mount -t devpts devpts /host/dev/pts
mkdir -m 1777 /scratch/upper /scratch/work # An overlay keeps the host's /tmp visible.
mount -t overlay -o lowerdir=/host/tmp,upperdir=/scratch/upper,workdir=/scratch/work tmp /host/tmp

hostname localhost
ip link set lo up
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local # Both ends of the cable are local addresses.
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
mac=02:00:00:00:00:0
host ip link add veth0 address ${mac}1 mtu "$mtu" type veth peer veth1 address ${mac}2 mtu "$mtu"
for i in 0 1; do
    ip addr add 10.78.0.$((i + 1))/24 dev veth$i
    ip link set veth$i up
done
for i in 0 1; do
    arp -i veth$i -s 10.78.0.$((2 - i)) $mac$((2 - i)) # Keeps ARP off an impaired cable.
    host rdma link add rxe$i type rxe netdev veth$i
    # shellcheck disable=SC2086 # The impairment is several words.
    [ -z "$netem" ] || host tc qdisc add dev veth$i root netem $netem
done

set +e
ulimit -l unlimited
ulimit -n 65536
mkfifo /out /err # A virtio port can be opened only once, which would break >/dev/stderr.
cat /out >"$(port out)" &
out=$!
cat /err >"$(port err)" &
err=$!
cp /job /host/run/job
host sh /run/job </dev/null >/out 2>/err
status=$?
for process in /proc/[0-9]*; do # What the job left behind would hold the pipes open.
    case ${process#/proc/} in 1 | "$out" | "$err") ;; *) kill -9 "${process#/proc/}" 2>/dev/null ;; esac
done
wait $out $err
echo $status >"$(port status)"
poweroff -f
