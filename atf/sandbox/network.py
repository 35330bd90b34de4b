"""An address and free ports for a sandbox's daemons."""

from __future__ import annotations

import contextlib
import random
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING

from atf.errors import CouldNotCheck

if TYPE_CHECKING:
    from atf.sandbox.loopback import Loopback

LOOPBACK = "127.0.0.1"
# Below the range that Linux hands to outgoing connections, so that none of those takes ours.
_PORTS = range(15000, 32000)


@dataclass(frozen=True)
class Network:
    address: str
    finds_host: bool
    """Whether the controller reaches this host although it is not a node."""
    hears_wildcard: bool
    """Whether srun can be called at the wildcard address, as 22.05 calls a host that is no node."""
    parameters: list[str]
    """Slurm's `CommunicationParameters`."""
    daemon_parameters: list[str]
    """Those that slurmd and slurmdbd can take as well, and srun cannot."""
    controller_port: int
    node_ports: list[int]
    database_port: int = 0
    """That of slurmdbd, if there is one."""
    loopback: Loopback | None = None


def claim(
    nodes: int,
    claims: contextlib.ExitStack,
    *,
    database: bool = False,
    loopback: Loopback | None = None,
) -> Network:
    """Ports for a controller and its nodes, safe from other sandboxes until `claims` closes."""
    controller, *others = (_claim_port(claims) for _ in range(nodes + 1))
    address = own_address()
    parameters: list[str] = []
    for_daemons: list[str] = []
    resolves = bool(address)
    if loopback:
        # An srun that is called by its full path stays outside, and must listen everywhere.
        address, parameters, for_daemons = LOOPBACK, ["NoCtldInAddrAny"], ["NoInAddrAny"]
    elif address:
        # These make Slurm listen on the host name's address alone, and not on every interface.
        # But srun and slurmctld are called back where their call to slurmd or slurmdbd came from,
        # which for Debian's 127.0.1.1 is 127.0.0.1.
        if _source_of_calls_to(address) == address:
            parameters += ["NoCtldInAddrAny", "NoInAddrAny"]
        else:
            parameters += [] if database else ["NoCtldInAddrAny"]
            for_daemons.append("NoInAddrAny")
    has_network = _has_ipv4_beyond_loopback()
    if not has_network:
        # Slurm then resolves no IPv4 address at all, unless it asks for both families.
        parameters.append("EnableIPv6")
    finds_host = resolves and has_network  # IPv6's wildcard address leads nowhere
    hears_wildcard = address == LOOPBACK or "NoInAddrAny" not in parameters
    ports = controller, others, _claim_port(claims) if database else 0
    return Network(
        address or LOOPBACK, finds_host, hears_wildcard, parameters, for_daemons, *ports, loopback
    )


def entering(network: Network) -> tuple[str, ...]:
    """What goes before the command line of a daemon that listens."""
    return network.loopback.enter if network.loopback else ()


def is_listening(address: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address, port)) == 0


def _claim_port(claims: contextlib.ExitStack) -> int:
    # Not the module's generator: test plugins seed it alike in every worker.
    for port in random.SystemRandom().sample(_PORTS, 200):
        # An abstract socket is a lock that every user sees, and that dies with its process.
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0slurm-atf-port-{port}")
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            lock.close()
            continue
        claims.enter_context(lock)
        return port
    raise CouldNotCheck(f"no free port between {_PORTS.start} and {_PORTS.stop}")


def own_address() -> str | None:
    """What the host's name resolves to, if that is an address of this machine."""
    try:
        address = socket.gethostbyname(socket.gethostname())
        with socket.socket() as probe:
            probe.bind((address, 0))
    except OSError:
        return None
    return address


def _source_of_calls_to(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, _PORTS.start))  # sends nothing
        return str(probe.getsockname()[0])


def _has_ipv4_beyond_loopback() -> bool:
    try:
        socket.getaddrinfo(LOOPBACK, None, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    except OSError:
        return False
    return True
