#!/bin/sh
# The body of every job and step: reports what it was given, then obeys orders until released.
# Usage: gate.sh FOLDER task|script
# Files are the only channel, and each is opened anew for every look, which NFS needs to see news.
# Where the run is on this machine, it rings a bell after each order, and no looking is needed.

folder=$1
rank=0
[ "$2" = task ] && rank=${SLURM_PROCID:-0}

report() {
    read -r names <"$folder/../variables" || return
    for name in $names; do
        eval "[ \"\${$name+set}\" ] && printf '%s=%s\\0' $name \"\$$name\""
    done
    if [ -e "$folder/devices" ]; then
        printf 'readable='
        while read -r file; do [ -r "$file" ] && printf '%s\n' "$file"; done <"$folder/devices"
        printf '\0'
    fi
    printf 'end\0'
}

# The number of an order names its files: the script, its process id, its output and its status.
# No `wait`: Slurm 25.05 starts tasks with SIGCHLD blocked, and dash would wait for ever.
run() {
    /bin/sh -c 'echo $$ >"$0/pid.$1"; . "$0/run.$1"' "$folder" "$1" \
        >"$folder/out.$1" 2>"$folder/err.$1"
    echo $? >"$folder/exit.$1"
}

signal() {
    # Only while it runs: afterwards its id may be another process's.
    [ -e "$folder/exit.$1" ] || { read -r pid <"$folder/pid.$1" && kill -s "$2" "$pid"; } 2>/dev/null
}

# shellcheck disable=SC2317  # the trap calls it
leave() {
    for command in $commands; do signal "$command" TERM; done
}

# Its srun was signalled too. If that is cut short, the step keeps the node for seconds more.
# shellcheck disable=SC2317  # the trap calls it
give_way() {
    tries=0
    for command in $commands; do
        while signal "$command" 0 && [ ! -e "$folder/exit.$command" ]; do
            [ $((tries += 1)) -lt 50 ] || exit 143
            sleep 0.02
        done
    done
    exit 143
}

bell=$folder/bell.$rank
[ -p "$bell" ] || [ ! -p "$folder/bell.0" ] || mkfifo "$bell"
if [ -p "$bell" ]; then exec 3<>"$bell"; else bell=; fi

commands=
trap leave EXIT
trap give_way TERM HUP INT
report >"$folder/task.$rank" || { echo "atf: cannot write in the work folder $folder" >&2; exit 97; }

obeyed=0 quiet=0 silence=0 last_beat=
while read -r beat <"$folder/../heartbeat"; do
    number=0
    while read -r target verb argument detail; do
        number=$((number + 1))
        [ $number -gt $obeyed ] || continue
        obeyed=$number quiet=0
        [ "$target" = "$rank" ] || [ "$target" = all ] || continue
        case $verb in
        run) commands="$commands $argument"; run "$argument" 3<&- & ;;
        signal) signal "$argument" "$detail" ;;
        release) : >"$folder/released.$rank"; exit "$argument" ;;
        esac
    done <"$folder/orders"

    [ -z "$bell" ] || { read -r _ <&3; continue; }
    # In hundredths of a second: quick while orders come, and gentle on the node when none do.
    if [ $quiet -lt 30 ]; then pause=2; elif [ $quiet -lt 300 ]; then pause=5; else pause=20; fi
    # Many gates at once would keep the file server, or a machine that has them all, busy.
    [ ! -e "$folder/gentle" ] || pause=25
    sleep 0.$((pause / 10))$((pause % 10)) 2>/dev/null || { pause=100; sleep 1; }
    quiet=$((quiet + pause)) silence=$((silence + pause))
    [ "$beat" = "$last_beat" ] || last_beat=$beat silence=0
    [ $silence -lt 1500 ] || break
done
echo "atf: the run that submitted this job is gone" >&2
exit 98
