#!/bin/sh
# shellcheck disable=SC2043,SC2119,SC2120,SC2317,SC2329  # a list may have one member, a function no caller
@ABOUT@
#
# Run it as an ordinary user, with Slurm and MUNGE on the PATH. It starts a private Slurm from the
# slurm.conf and gres.conf beside it, on stand-in GPUs, and touches no other cluster.
# Exit status: 1 if Slurm answers as it did, 0 if it answers otherwise, 2 if it could not be asked.

# Each `saw` compares what Slurm says now with what it said when the fault was found.
scenario() {
@SCENARIO@
}

# How the scenario looks at Slurm.

saw() {
    echo "    $1"
    [ "$1" = "$2" ] || { echo "    but it was: $2"; differs=yes; }
}

# The job id in what salloc or sbatch printed.
job_id() {
    tee -a commands.log | sed -n 's/^\(.*Granted job allocation \)\{0,1\}\([0-9][0-9]*\)$/\2/p'
}

grants() { sed -n 's/^ *Nodes=\([^ ]*\) \(CPU_IDs=.* GRES=[^ ]*\).*/\1 \2/p' | one_line; }
given() { { [ -n "$1" ] && scontrol --details show job "$1"; } | grants; }

# Runs a job to its end. Then `ran` tells what it was given.
run() { : >record && "$@" >run.told 2>>commands.log; await is_empty --states=completing; }
ran() { grants <record; }

# Arguments: a count and a command. Submits that many at once, and cancels those that are granted.
race() {
    count=$1 && shift
    ids=$(for _ in $(seq "$count"); do "$@" 2>&1 | job_id & done)
    for id in $ids; do scancel "$id" && await has_ended "$id"; done
    echo "$(echo "$ids" | grep -c .) granted"
}

# Cancels those of these jobs that were accepted.
withdraw() {
    for id; do [ -z "$id" ] || scancel --quiet "$id"; done
    await is_empty --states=completing
}

holds() { [ -n "$1" ] && job_has "$1" 'JobState=(RUNNING|SUSPENDED)' && echo yes || echo no; }
overtaken() { [ "$(holds "$2") $(holds "$1")" != "yes no" ] || echo yes; }
in_service() { scontrol show node | grep -Eq '^ *State=[^ ]*(DOWN|DRAIN|INVAL)' && echo no || echo yes; }

# Arguments: a waiting job, and by how many seconds it may be expected before any job ends.
plan() {
    SLURM_TIME_FORMAT=%s squeue --noheader --format='%i %T %S %e' | awk -v id="$1" -v slack="$2" '
        $1 == id && $2 == "PENDING" { start = $3 + 0 }
        $2 == "RUNNING" && (!end || $4 + 0 < end) { end = $4 + 0 }
        END { print (start && start + slack < end ? "too early" : "nothing") }'
}

# Arguments: the minutes to round to, and a command with --test-only.
forecast() {
    step=$1 && shift
    "$@" 2>&1 | sed -n 's/.*to start at \([0-9]*\) .* on nodes \([^ ]*\).*/\1 \2/p' |
        awk -v now="$(date +%s)" -v step="$step" '
            { print $2, "in", int(($1 - now) / 60 / step + 0.5) * step, "minutes" }' | one_line
}

told() { sort "$1.told" | sed -E "s/ (@UNSHOWN@)=[^ ]*//g" | one_line; }

used() {
    scontrol --details show node |
        sed -n 's/^NodeName=\([^ ]*\).*/\1/p; s/^ *GresUsed=//p' | one_line
}

# The error, with N for each number, if a daemon has logged it.
complaint() { sed 's/[0-9][0-9]*/N/g' log/*.log | grep -Fo -e "$1" | sort -u | one_line; }

one_line() { paste -s -d ' ' - | grep . || echo nothing; }

# How it waits for Slurm.

await() {
    tries=0
    until "$@"; do
        tries=$((tries + 1))
        [ $tries -lt 600 ] || fail "timed out waiting until: $*"
        sleep 0.05
    done
}

# Arguments: seconds and a command, which need not come true.
await_at_most() {
    deadline=$(($(date +%s) + $1)) && shift
    until "$@" || [ "$(date +%s)" -gt "$deadline" ]; do sleep 0.1; done
}

job_has() { [ -z "$1" ] || scontrol show job "$1" | grep -Eq "$2"; }
has_ended() { job_has "$1" 'JobState=(CANCELLED|COMPLETED|FAILED|PENDING)'; }
is_planned() { job_has "$1" 'StartTime=[0-9]'; }
has_told() { [ "$(wc -l <"$1.told")" -ge "$2" ]; }
is_gone() { ! kill -0 "$1" 2>/dev/null; }
is_empty() { [ -z "$(squeue --noheader "$@" 2>/dev/null)" ]; }
is_settled() { ! scontrol show node | grep -q COMPLETING; }
has_left() { ! scontrol show step 2>/dev/null | grep -q "SrunHost:Pid=.*:$1\$"; }
is_up() { scontrol show node >nodes 2>&1 && ! grep -Eq 'SlurmdStartTime=None|RESPOND' nodes; }

# Arguments: the job's name and its id. A job that has to wait is withdrawn.
await_script() {
    await script_is_decided "$@"
    has_told "$1" 1 || [ -z "$2" ] || scancel "$2"
}
script_is_decided() { has_told "$1" 1 || job_has "$2" 'Reason=(Resources|Priority|BadC|.*topology)'; }

# Arguments: the step's name, its number of tasks and its srun. A step that has to wait is withdrawn.
await_step() {
    await step_is_decided "$@"
    has_told "$1" "$2" || { is_gone "$3" || kill "$3"; wait "$3"; }
}
step_is_decided() {
    has_told "$1" "$2" || is_gone "$3" || scontrol show step |
        awk -v RS= "/State=PENDING/ && /SrunHost:Pid=[^ ]*:$3(\n|\$)/" | grep -q .
}

prepare() { rm -f "$1.hold" && mkfifo "$1.hold" && : >"$1.told"; }
release() { sed 's/.*//' "$1.told" 1<>"$1.hold"; }

# The private Slurm.

fail() {
    echo "$0: $1" >&2
    tail -n 5 commands.log ./*.out >&2 2>/dev/null
    exit 2
}

start_controller() {
    bin/slurmctld -D "$@" >>slurmctld.out 2>&1 &
    controller=$!
}

restart_controller() {
    kill "$controller" && wait "$controller"
    start_controller "$@"
    await is_up
}

start_node() {
    SLURM_CONF=$dir/$1.conf bin/slurmd -D -N "$1" -d "$dir/bin/slurmstepd" >>"$1.out" 2>&1 &
    daemons="$daemons $!"
    echo $! >"$1.process"
}

started_at() { scontrol show node "$1" | grep -o 'SlurmdStartTime=[^ ]*'; }
has_restarted() { [ "$(started_at "$1")" != "$2" ]; }

restart_node() {
    before=$(started_at "$1") && old=$(cat "$1.process")
    kill "$old" && wait "$old"
    daemons=$(for pid in $daemons; do [ "$pid" = "$old" ] || echo "$pid"; done)
    sleep 1
    listen_narrowly && start_node "$1" && await has_restarted "$1" "$before" && let_srun_be_called
}

# Restarts a node without its lines of gres.conf, and then with them.
invalidate_and_mend() {
    mv gres.conf gres.whole && grep -v "^NodeName=$1 " gres.whole >gres.conf
    restart_node "$1"
    mv gres.whole gres.conf
    restart_node "$1"
}

# Only slurmd may read NoInAddrAny where the host is 127.0.1.1, as srun is called at 127.0.0.1.
listen_narrowly() { sed -i "s/^CommunicationParameters=.*/CommunicationParameters=$network/" slurm.conf; }
let_srun_be_called() { case $address in 127.0.1.*) sed -i 's/,NoInAddrAny//' slurm.conf ;; esac; }

start_munge() {
    bin/munged --foreground --force --socket="$dir/$1.socket" --key-file="$dir/munge.key" \
        --pid-file="$dir/$1.pid" --seed-file="$dir/$1.seed" >"$1.out" 2>&1 &
    daemons="$daemons $!"
    await test -e "$1.pid"
}

start_slurm() {
    mkdir bin dev log spool state
    for name in munged slurmctld slurmd slurmstepd; do
        program=$(command -v $name || command -v $name-wlm) || fail "$name is not on the PATH"
        ln -s "$program" bin/$name
    done
    # Slurm takes any character device for a GPU.
    for name in @DEVICES@; do ln -s /dev/null "dev/$name"; done

    port=${FIRST_PORT:-$((10000 + $$ % 490 * 10))}
    address=$(getent ahostsv4 "$(uname -n)" | awk 'NR == 1 { print $1 }')
    for name in slurm.conf gres.conf; do
        awk -v port="$port" '/@PORT@/ { sub(/@PORT@/, port++) } 1' "$here/$name" |
            sed "s|@DIR@|$dir|g; s|@USER@|$(id -un)|; s|@ADDRESS@|${address:-127.0.0.1}|" >$name
    done
    [ ! -e "$here/topology.conf" ] || cp "$here/topology.conf" .
    # Listen on the host's own address. Where that is loopback alone, Slurm needs the second form.
    if [ -n "$address" ]; then network=NoCtldInAddrAny,NoInAddrAny; else network=EnableIPv6; fi
    echo "CommunicationParameters=$network" >>slurm.conf
    for plugins in "${program%/*}"/../lib*/slurm* "${program%/*}"/../lib/*/slurm*; do
        [ -e "$plugins/auth_munge.so" ] && echo "PluginDir=$plugins" >>slurm.conf && break
    done
    case $(bin/slurmd -V) in
    *' 2'[0-3].*) echo CgroupPlugin=cgroup/v1 ;;
    *) echo CgroupPlugin=disabled ;;
    esac >cgroup.conf
    : >plugstack.conf
@SCRIPTS@
    chmod +x ./*.sh

    (umask 077 && head -c 128 /dev/urandom >munge.key)
    start_munge munge
    start_controller
    await scontrol show partition >/dev/null
    for name in @NODES@; do
        mkdir "spool/$name"
        # Most builds refuse a credential that their munged has seen, even for another node.
        start_munge "munge-$name"
        printf 'Include %s\nAuthInfo=socket=%s\n' "$SLURM_CONF" "$dir/munge-$name.socket" >"$name.conf"
        start_node "$name"
    done
    await is_up
    let_srun_be_called
}

stop_slurm() {
    trap - EXIT
    for name in ./*.hold; do [ -p "$name" ] && release "${name%.hold}"; done
    if [ -n "$controller" ] && ! is_gone "$controller"; then
        scancel --quiet --user="$(id -un)" 2>/dev/null
        (await is_empty)
        daemons="$controller $daemons"
    fi
    for pid in $daemons; do is_gone "$pid" || kill "$pid"; done
    wait
    cd / && rm -rf "$dir"
}

here=$(cd "$(dirname "$0")" && pwd)
for name in slurm.conf gres.conf; do [ -r "$here/$name" ] || fail "$name must be beside it"; done
# Nothing may lead the commands to another cluster, or change what they ask for.
for name in $(env | sed -nE 's/^((SLURM|SBATCH|SRUN|SALLOC|SCANCEL|SCONTROL|SQUEUE)_\w*)=.*/\1/p'); do
    unset "$name"
done
unset @SCRUBBED@
dir=$(mktemp -d /tmp/repeat.XXXXXX) && cd "$dir" || exit 2
export SLURM_CONF="$dir/slurm.conf" PATH="$PATH:/usr/local/sbin:/usr/sbin"
controller='' daemons='' differs=''
trap stop_slurm EXIT
trap 'exit 2' HUP INT TERM

start_slurm
scontrol version
scenario
[ -z "$differs" ] || { echo "Slurm answered otherwise this time."; exit 0; }
echo "Slurm answered as it did when the fault was found."
exit 1
