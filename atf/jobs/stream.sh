#!/bin/sh
# The gate where no folder is shared: orders come on standard input, and reports go to standard output.
# Usage: sh -c "$(cat stream.sh)" sh FOLDER task|script VARIABLES DEVICES
# A line "@atf RANK FILE END TEXT" adds TEXT to what gate.sh would write into FILE, and then a
# newline, a zero byte or nothing, as END is n, 0 or -. It ends when its input does.

rank=0
[ "$2" = task ] && rank=${SLURM_PROCID:-0}
folder=$1.$rank
mkdir -m 700 "$folder" || exit 97
exec 5>&1

say() { printf '@atf %s %s %s %s\n' "$rank" "$1" "$2" "$3" >&5; }

# Slurm keeps the lines of several tasks apart only while they are short.
tell() (
    LC_ALL=C end=n
    while [ $end = n ]; do
        IFS= read -r line || end=-
        while [ ${#line} -gt 400 ]; do
            piece=$(printf '%.400s' "$line")
            say "$1" - "$piece"
            line=${line#"$piece"}
        done
        say "$1" $end "$line"
    done
)

report() {
    for name in $1; do
        eval "[ \"\${$name+set}\" ] && printf '%s=%s' $name \"\$$name\" | tell task.$rank" || continue
        say "task.$rank" 0
    done
    if [ -n "$2" ]; then
        say "task.$rank" - readable=
        for file in $2; do [ -r "$file" ] && say "task.$rank" n "$file"; done
        say "task.$rank" 0
    fi
    say "task.$rank" 0 end
}

# No `wait`: Slurm 25.05 starts tasks with SIGCHLD blocked, and dash would wait for ever.
run() {
    { {
        /bin/sh -c 'echo $$ >"$0/pid.$1"; . "$0/run.$1"' "$folder" "$1" 3>&- 5>&-
        echo $? >"$folder/exit.$1"
    } 2>&1 >&3 | tell "err.$1"; } 3>&1 | tell "out.$1"
    read -r status <"$folder/exit.$1" && say "exit.$1" n "$status"
} 2>/dev/null

signal() {
    # Only while it runs: afterwards its id may be another process's.
    [ -e "$folder/exit.$1" ] || { read -r pid <"$folder/pid.$1" && kill -s "$2" "$pid"; } 2>/dev/null
}

# shellcheck disable=SC2317  # the trap calls it
leave() {
    for command in $commands; do signal "$command" TERM; done
    rm -rf "$folder"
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

commands=
trap leave EXIT
trap give_way TERM HUP INT
report "$3" "$4"

while read -r target verb argument detail; do
    [ "$target" = "$rank" ] || [ "$target" = all ] || continue
    case $verb in
    put) printf %b "$detail" >"$folder/$argument" ;;
    run)
        commands="$commands $argument"
        run "$argument" </dev/null &
        ;;
    relay)
        # Open at both ends, the pipe keeps its orders until the command, an srun, reads them.
        commands="$commands $argument"
        mkfifo "$folder/in.$argument" && exec 4<>"$folder/in.$argument"
        run "$argument" <&4 4<&- &
        exec 4<&-
        ;;
    pass) printf '%s\n' "$detail" 1<>"$folder/in.$argument" ;;
    signal) signal "$argument" "$detail" ;;
    release) say "released.$rank" -; exit "$argument" ;;
    esac
done
echo "atf: the run that submitted this job is gone" >&2
exit 98
