#!/usr/bin/env bash
# Checks the Debian package on a machine with systemd and cgroup v2. `.ci/extended vm` runs it in a virtual machine, as
# root, once for each boot. The current folder has the package, an empty disk image, and the previous release's
# binary and agent unit.
set -euo pipefail
: "${BOOT:?this script changes the whole machine, so only .ci/extended runs it}"
files=$PWD
disk=/mnt/data-disk
take_600_mib=(dd if=/dev/zero of=/dev/null bs=600M count=1)
cd /root
export ALLOT_SERVERS=vm:7340 ALLOT_CA=/root/certs/ca.pem

# Usage: check TITLE FUNCTION
# Runs the function in a subshell, which stops at its first error. Later checks run in any case.
check() {
  local status
  set +e
  (
    set -ex
    "$2"
  ) >output 2>&1
  status=$?
  set -e
  if [ $status -eq 0 ]; then
    echo "passed  $1"
  else
    echo "FAILED  $1" | tee -a failures
    tail -n 25 output
    journalctl --boot --unit 'allot*' --lines 10 --no-pager
  fi
}

eventually() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    [ $SECONDS -lt $deadline ] || return 1
    sleep 0.5
  done
}

run() { timeout 90 allot run "$@"; }
is_ready() { allot nodes | grep -E "^$1 .*\bready\b"; }
pid_of() { pgrep --full --exact "$1"; }
keeper() { pid_of '.* keeper /var/lib/allot/agent'; }
is_in_scope() { grep /allot.slice/allot-keeper- "/proc/$(keeper)/cgroup"; }

# Usage: in_session USER COMMAND...
in_session() { systemd-run --quiet --wait --pipe --same-dir --uid "$1" --property PAMName=login -- "${@:2}"; }

runs_out_of_memory() {
  local status=0
  "$@" 2>said || status=$?
  cat said
  [ $status -eq 137 ] && grep 'out of memory' said && ! grep 'not enforced' said
}

# These are the steps of "Deploying a cluster" in docs/operations.md. The long timeouts show that a rebooted node waits
# for neither.
deploy() {
  dpkg --install "$files"/allot_*.deb
  allot cluster certs vm
  install -D -m 640 -g allot-server -t /etc/allot certs/{ca.pem,vm.pem,vm.key}
  cat >/etc/allot/server.toml <<END
listen = "0.0.0.0:7340"
peer_listen = "0.0.0.0:7341"
advertise = "https://vm:7340"
peer_advertise = "vm:7341"
cert = "vm.pem"
key = "vm.key"
peer_ca = "ca.pem"
node_timeout = "10m"
pause_after = "20m"
END
  systemctl enable --now allot-server
  eventually curl --silent --fail --cacert certs/ca.pem https://vm:7340/healthz
  allot cluster init --ca certs/ca.pem vm:7340 >token
  cat >/etc/allot/agent.toml <<END
name = "n1"
servers = ["vm:7340"]
ca = "ca.pem"
token = "$(ALLOT_TOKEN=$(<token) allot token create n1 --node)"
resources = { cpu = 8, gpu = 2 }
END
}

# Starts a task, upgrades the package and restarts the agent. The task must end normally, in its first attempt.
survives_an_upgrade() {
  local job pid
  job=$(allot submit -- sh -c 'sleep 4000; true')
  eventually pid_of 'sleep 4000'
  pid=$(pid_of 'sleep 4000')
  dpkg --install "$files"/allot_*.deb
  systemctl restart allot-agent
  run -- true
  kill "$pid"
  timeout 60 allot wait "$job"
  allot tasks "$job" --json | grep -E '"attempt": ?1\b'
}

upgrades_from_the_previous_release() {
  install "$files/allot-previous" /opt/allot
  sed 's|/usr/local/bin/|/opt/|' "$files/previous-agent.service" >/usr/lib/systemd/system/allot-agent.service
  systemctl daemon-reload
  systemctl enable --now allot-agent
  survives_an_upgrade
  eventually is_in_scope
}

enforces_memory_limits() {
  local neighbour before
  neighbour=$(allot submit -- sleep 4001)
  eventually pid_of 'sleep 4001'
  before=$(pid_of 'sleep 4001' && keeper && systemctl show --property MainPID allot-agent)
  runs_out_of_memory run --memory 64Mi -- "${take_600_mib[@]}"
  [ "$(pid_of 'sleep 4001' && keeper && systemctl show --property MainPID allot-agent)" = "$before" ]
  allot cancel "$neighbour"
}

may_lock_memory() { [ "$(run -- bash -c 'ulimit -l')" = unlimited ]; }

separates_users() {
  local ana bob job pid work
  ana=$(allot token create ana)
  bob=$(allot token create bob)
  job=$(ALLOT_TOKEN=$ana allot submit -- sh -c 'echo private >file; exec sleep 4002')
  eventually pid_of 'sleep 4002'
  pid=$(pid_of 'sleep 4002')
  work=$(readlink "/proc/$pid/cwd")
  local script="kill -0 $pid && echo signal
    for file in /proc/$pid/environ $work/file /etc/allot/agent.toml /etc/allot/vm.key /root/certs/ca.key; do
      cat \$file >/dev/null && echo \${file##*/}
    done
    echo end"
  [ "$(ALLOT_TOKEN=$bob run -- sh -c "$script")" = end ]
  ALLOT_TOKEN=$ana run -- sh -c "$script" | grep -x signal
  allot cancel "$job"
}

# The two device files are stand-ins, with the numbers of /dev/zero and /dev/full.
fences_gpus() {
  # shellcheck disable=SC2016
  local probe='for name in null nvidia0 nvidia1; do if (true </dev/$name) 2>/dev/null; then echo $name; fi; done | xargs'
  local holder
  mknod -m 666 /dev/nvidia0 c 1 5
  mknod -m 666 /dev/nvidia1 c 1 7
  trap 'rm /dev/nvidia[01]' EXIT
  [ "$(run --gpu 2 -- sh -c "$probe")" = "null nvidia0 nvidia1" ]
  [ "$(run -- sh -c "$probe")" = null ]
  holder=$(allot submit --gpu 1 -- sleep 4003)
  eventually pid_of 'sleep 4003'
  [ "$(run --gpu 1 -- sh -c "$probe")" = "null nvidia1" ]
  allot cancel "$holder"
}

enforces_limits_when_started_by_hand() {
  (umask 077 && printf 'servers = ["vm:7340"]\nca = "%s"\ntoken = "%s"\n' "$ALLOT_CA" \
    "$(allot token create n2 --node)" >n2.toml)
  # The shell stays in the session's cgroup, as a login shell does.
  in_session root sh -c 'allot agent --config n2.toml --name n2 --dir /var/lib/n2; true' \
    >n2.log 2>&1 &
  eventually is_ready n2
  allot nodes drain n1
  trap 'allot nodes resume n1; allot nodes drain n2' EXIT
  runs_out_of_memory run --memory 64Mi -- "${take_600_mib[@]}"
  may_lock_memory
}

dev_enforces_limits_or_warns() {
  local dev=(timeout 240 allot dev --port 0 --servers 1 --agents 1 job.toml)
  unset ALLOT_SERVERS ALLOT_CA ALLOT_TOKEN
  cd /home/tester
  printf 'memory = "64Mi"\ncommand = ["sh", "-c", "%s"]\n' "${take_600_mib[*]}" >job.toml
  runs_out_of_memory in_session tester "${dev[@]}"
  # Outside a login session, the user has no service manager.
  HOME=$PWD setpriv --reuid tester --regid tester --init-groups "${dev[@]}" 2>said
  [ "$(grep -c 'limits are not enforced' said)" -eq 1 ]
}

# No target of systemd is ordered after a mount with `nofail`, and its unit's name needs an escape.
mount_a_disk() {
  cp "$files/disk.img" /disk.img
  mkdir $disk
  echo "/disk.img $disk ext4 loop,nofail 0 0" >>/etc/fstab
  systemctl daemon-reload
  systemctl start $disk
  chmod 777 $disk
}

start_a_task_that_saves_at_sigterm() {
  allot submit --on-disconnect pause --grace 1m -- sh -c "
    trap 'echo SIGTERM >>$disk/log; left=5' TERM
    echo >>$disk/starts
    left=-1
    until [ \$left -eq 0 ]; do sleep 1; left=\$((left - 1)); done
    echo saved >>$disk/log"
  eventually test -e $disk/starts
}

saved_at_sigterm() {
  systemctl start $disk
  [ "$(cat $disk/log)" = $'SIGTERM\nsaved' ]
}

has_started_twice() { [ "$(wc -l <$disk/starts)" -eq 2 ]; }

rejoins_at_once() {
  eventually has_started_twice
  is_ready n1
  is_in_scope
}

if [ "$BOOT" -eq 1 ]; then
  systemctl --version | sed -n 1p
  check "a disk is mounted" mount_a_disk
  check "the package installs, and a cluster starts" deploy
  [ ! -e failures ]
fi
ALLOT_TOKEN=$(<token)
export ALLOT_TOKEN
if [ "$BOOT" -eq 1 ]; then
  check "a task survives the upgrade from the previous release" upgrades_from_the_previous_release
  check "a task survives the package's upgrade and the agent's restart" survives_an_upgrade
  check "a task that takes too much memory is killed, and nothing else" enforces_memory_limits
  check "a task may lock any amount of memory" may_lock_memory
  check "two users' tasks are separated" separates_users
  check "a task opens only its own GPUs" fences_gpus
  check "an agent that root starts by hand enforces limits" enforces_limits_when_started_by_hand
  check "allot dev enforces limits in a user's session, and warns elsewhere" dev_enforces_limits_or_warns
  check "a task is running before the reboot" start_a_task_that_saves_at_sigterm
  reboot_vm
fi
check "at the reboot, a task got one SIGTERM, and time to write to a mounted disk" saved_at_sigterm
check "the node rejoins at once, and the task starts again" rejoins_at_once
[ ! -e failures ]
