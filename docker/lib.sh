# What docker/build and docker/run share.
# shellcheck shell=bash

# Apart from every status of pytest's, and what `docker run` itself uses.
readonly COULD_NOT_RUN=125

say() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }

die() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit "$COULD_NOT_RUN"
}

debian_release_with() {
    case $1 in
        22.05) echo bookworm ;;
        24.11) echo trixie ;;
        26.05) echo forky ;;
        *) die "there is no image of Slurm '$1'. Choose 22.05, 24.11 or 26.05." ;;
    esac
}

require_engine() {
    local answer limit=()
    command -v docker >/dev/null || die "no Docker engine answers: there is no docker command."
    if command -v timeout >/dev/null; then limit=(timeout 30); fi
    answer=$(${limit[@]+"${limit[@]}"} docker version --format '{{.Server.Version}}' 2>&1) ||
        die "no Docker engine answers. Start one, or point DOCKER_HOST at one.
${answer:-docker version said nothing in 30 s.}"
}
