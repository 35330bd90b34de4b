"""What a task's cards show of MPS: its limit, and whether the daemon serves several users."""

from __future__ import annotations

import re
from collections.abc import Iterator

from atf.rules.cards.look import Look, Seen

PAIR = 2
"""The hardware hands out multiprocessors in pairs."""

PRICE = "its server runs as root, and users' jobs are no longer isolated from each other on a GPU"
_CURE = f"Start the daemon as root with -multiuser-server. The price: {PRICE}."


def faults(look: Look) -> Iterator[str]:
    for card in look.sight.cards:
        own, whole = card.multiprocessors, look.whole(card).multiprocessors
        if look.is_whole and own and whole and own < whole - PAIR:
            yield (
                f"{look.who} has all of GPU {_numbers(look, card)}, but the MPS daemon in "
                f"{look.sight.pipes} holds it to {own} of {whole} multiprocessors. Have the Prolog "
                "stop the daemon for such a job, or leave its default percentage at 100."
            )
        elif look.view.percentage is not None and len(look.sight.cards) == 1:
            yield from _of_a_share(look, card, look.view.percentage)
    if look.demands and look.demands.mps_multiuser and (text := one_user_at_a_time(look)):
        yield f"site.toml demands mps_multiuser, but {text}"


def _of_a_share(look: Look, card: Seen, percentage: int) -> Iterator[str]:
    own = card.multiprocessors
    whole = look.whole(card).multiprocessors if look.is_measured else None
    can_use = f"it can use {own} of {whole} multiprocessors" if whole else "it has the whole card"
    is_off = own and whole and abs(own - whole * percentage / 100) > PAIR
    if card.is_mps_client is False or (card.is_mps_client is None and is_off and own == whole):
        yield (
            f"{look.who} is no MPS client on GPU {_numbers(look, card)}: it reaches no daemon in "
            f"{look.sight.pipes}, so nothing enforces its {percentage} percent, and {can_use}. "
            "Slurm does not start nvidia-cuda-mps-control: the Prolog must, and the TaskProlog "
            "must give jobs the daemon's CUDA_MPS_PIPE_DIRECTORY."
        )
    elif is_off:
        yield (
            f"{look.who} has {percentage} percent of GPU {_numbers(look, card)}, but {can_use}. "
            "Start the MPS daemon without CUDA_MPS_ACTIVE_THREAD_PERCENTAGE, which is its ceiling."
        )


def _numbers(look: Look, card: Seen) -> str:
    return ",".join(map(str, look.gpus_behind(card.uuid)))


def is_client(look: Look) -> bool:
    """Whether it is a job of a share that has reached a daemon."""
    answers = [card.is_mps_client for card in look.sight.cards]
    return look.view.percentage is not None and bool(answers) and False not in answers


def has_roots_server(look: Look) -> bool:
    """Whether the MPS server on its cards is root's, as one for several users is."""
    processes = [process for state in look.states for process in state.processes]
    return any((each.name, each.user) == ("nvidia-cuda-mps-server", "root") for each in processes)


def has_its_own_daemon(look: Look) -> bool:
    """Whether the pipe directory is named after the job, so that nobody else waits there."""
    job = look.view.env.get("SLURM_JOB_ID", "0")
    is_no_gpu = int(job) >= len(look.node.gpus)
    return is_no_gpu and job in re.findall(r"[0-9]+", look.sight.pipes)


def one_user_at_a_time(look: Look) -> str | None:
    """What befalls a second user's job, if the node shows that the daemon does not serve both."""
    if look.sight.is_multiuser is not False or not is_client(look) or has_its_own_daemon(look):
        return None
    return (
        "MPS serves one user at a time: a second user's job on the same GPU cannot compute until "
        f"the first user's have ended, although Slurm shows both as running. {_CURE}"
    )
