"""Runs a program that cannot open a datagram socket. This is a plain script, for a quick start.

A daemon of Slurm's that stops on its files says so in the system's log, which nothing in those
files can prevent. That takes such a socket, and so does asking a name server.
"""

import ctypes
import errno
import os
import struct
import sys

SOCKET_CALLS = {"x86_64": 41, "aarch64": 198, "riscv64": 198, "ppc64le": 326}

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_CALL, _SECOND_ARGUMENT, _DATAGRAM = 0, 24, 2
_FAIL, _ALLOW = 0x0005_0000 | errno.EPERM, 0x7FFF_0000
_SET_NO_NEW_PRIVS, _SET_SECCOMP, _MODE_FILTER = 38, 22, 2


def main() -> None:
    steps = [  # operation, steps to skip if true and if false, operand
        (_LOAD, 0, 0, _CALL),
        (_IF_EQUAL, 0, 4, SOCKET_CALLS[os.uname().machine]),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_AND, 0, 0, 0xF),
        (_IF_EQUAL, 0, 1, _DATAGRAM),
        (_RETURN, 0, 0, _FAIL),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    if prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(_SET_SECCOMP, _MODE_FILTER, program, 0, 0):
        sys.exit("this kernel has no seccomp filters")
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
