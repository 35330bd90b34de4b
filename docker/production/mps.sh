# How this node runs MPS, by the word in /work/mps.NODE: one daemon for the `node`, which runs from
# the start, one for each `gpu`, or one for each `job`. The Prolog starts the last two.
# shellcheck shell=sh disable=SC2034
[ -n "${CUDA_MPS_ACTIVE_THREAD_PERCENTAGE:-}" ] || exit 0

way=node
[ ! -e "/work/mps.$SLURMD_NODENAME" ] || read -r way <"/work/mps.$SLURMD_NODENAME"
case $way in
gpu) pipes=/run/mps/gpu_${SLURM_STEP_GPUS:-${SLURM_JOB_GPUS:-$CUDA_VISIBLE_DEVICES}} ;;
job) pipes=/run/mps/job_$SLURM_JOB_ID ;;
*) exit 0 ;;
esac
