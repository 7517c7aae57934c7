"""What a message's file name says: its place in line, its ticket, and who holds it.

    new/BASE                       as delivered
    cur/BASE:walq.TICKET.HOLDER    held by a FileQueue
    new/BASE:walq.TICKET           given back
    cur/ anything else             held by a consumer that does not say who it is, such as npm's file-queue

A ticket is given at the first claim and stays. It tells apart two files that were delivered under one name,
so that no rename of ours replaces a file.
"""

import os
import re
import socket
import time
from typing import NamedTuple

_TICKETED = re.compile(r"(.+):walq\.([0-9a-f]{24})(?:\.([0-9a-f]{16}))?", re.DOTALL)
_NUMBERED = re.compile(r"([0-9]+)\.([0-9]+)\.[0-9]+\.[0-9]+\.")
_DIGITS = re.compile(r"([0-9]+)")
_LONGEST_BASE = 200
"""Bytes. With a ticket and a holder it still fits the 255 that filesystems allow."""

Place = tuple[int, int, tuple[str | int, ...]]
_latest = 0


class Name(NamedTuple):
    base: str
    ticket: str | None = None
    holder: str | None = None

    def __str__(self) -> str:
        held = f".{self.holder}" if self.holder else ""
        return f"{self.base}:walq.{self.ticket}{held}" if self.ticket else self.base

    def ticketed(self, holder: str | None = None) -> "Name":
        """The name while `holder` has the file or, without one, when it has been given back."""
        base = self.base
        while len(os.fsencode(base)) > _LONGEST_BASE:
            base = base[:-1]
        return Name(base, self.ticket or os.urandom(12).hex(), holder)


def parse(name: str) -> Name:
    match = _TICKETED.fullmatch(name)
    return Name(*match.groups()) if match else Name(name)


def fresh() -> str:
    """`<milliseconds>.<counter>.<pid>.<random>.<host>`, later than any before it, even if the clock was set back.

    The counter is the nanosecond within the millisecond, which orders the pushes of different processes too.
    It is padded because file-queue sorts names as text.
    """
    global _latest
    _latest = now = max(time.time_ns(), _latest + 1)
    host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
    return f"{now // 1_000_000}.{now % 1_000_000:06}.{os.getpid()}.{int.from_bytes(os.urandom(8))}.{host}"


def numbered_place(name: str) -> Place | None:
    """The place of a name in file-queue's form."""
    match = _NUMBERED.match(name)
    return (int(match[1]), int(match[2]), ()) if match else None


def dated_place(name: str, modified_ns: int) -> Place:
    """The place of any other name. File times are coarse, so ties go by the name, with 9 before 10."""
    parts = _DIGITS.split(parse(name).base)
    return *divmod(modified_ns, 1_000_000), tuple(int(part) if n % 2 else part for n, part in enumerate(parts))
