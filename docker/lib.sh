# What the scripts in this folder share.
# shellcheck shell=bash disable=SC2034

# Each Slurm version that has an image, and the Debian release that holds it. Its nodes are in conf/.
readonly IMAGES='22.05=bookworm 24.11=trixie 26.05=forky'
readonly DEFAULT_VERSION=24.11
# A profile is a folder in conf/ if it changes Slurm, and compose.NAME.yaml if the containers.
readonly PROFILES='accounting configless confinement production shards unshared'

# Apart from every status of pytest's, and what `docker run` itself uses.
readonly COULD_NOT_RUN=125

engine=docker
if ! command -v docker >/dev/null && command -v podman >/dev/null; then
    engine=podman
    docker() { podman "$@"; }
fi

say() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }

die() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit "$COULD_NOT_RUN"
}

versions() {
    local image
    for image in $IMAGES; do echo "${image%=*}"; done
}

# Prints "a, b or c" for the words in $1.
one_of() { xargs <<<"$1" | sed -E 's/ /, /g; s/, ([^,]*)$/ or \1/'; }

debian_release_with() {
    local image
    for image in $IMAGES; do
        if [[ ${image%=*} == "$1" ]]; then echo "${image#*=}" && return; fi
    done
    die "there is no image of Slurm '$1'. Choose $(one_of "$(versions)")."
}

require_engine() {
    local answer limit=()
    command -v docker >/dev/null ||
        die "no Docker engine answers: there is no docker command, and no podman."
    if command -v timeout >/dev/null; then limit=(timeout 30); fi
    answer=$(${limit[@]+"${limit[@]}"} "$engine" ps --quiet --latest 2>&1) ||
        die "no Docker engine answers. Start one, or point DOCKER_HOST at one.
${answer:-$engine said nothing in 30 s.}"
}
