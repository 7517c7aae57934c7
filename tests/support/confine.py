"""Run a command under a seccomp filter: confine.py CALL,CALL,… FAMILY,FAMILY,… COMMAND…

Any other system call or address family kills the process, so that a use cannot go unnoticed.
"""

import ctypes
import os
import socket
import sys

KILL_PROCESS, ALLOW, EQUAL = 0x80000000, 0x7FFF0000, 4


class Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("operator", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def main(calls, families, *command):
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ctypes.c_uint32(KILL_PROCESS)))

    def allow(call, *comparisons):
        # A negative number is a call that this architecture lacks.
        if (number := seccomp.seccomp_syscall_resolve_name(call.encode())) >= 0:
            array = (Comparison * len(comparisons))(*comparisons)
            assert seccomp.seccomp_rule_add_array(rules, ctypes.c_uint32(ALLOW), number, len(array), array) == 0

    for call in set(calls.split(",")) - {"socket"}:
        allow(call)
    for family in families.split(","):
        allow("socket", Comparison(0, EQUAL, getattr(socket, family)))
    assert seccomp.seccomp_load(rules) == 0
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
