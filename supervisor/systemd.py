"""Telling systemd how the service is, by the protocol of sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress


class Notifier:
    """Does nothing outside systemd. Takes its variables out of the environment, so that no job can speak for it."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.listening = bool(address)
        period, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        watched = period.isdecimal() and pid in ("", str(os.getpid()))
        self.watchdog = int(period) / 1e6 if watched else 0.0
        self._status = ""
        self._pinged = float("-inf")

    def _send(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(1)
                channel.sendto("\n".join(lines).encode(errors="replace"), self._address)

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self, seconds: float) -> None:
        self._send("STOPPING=1", f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}")

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._send(f"STATUS={' '.join(text.split())[:1000]}")

    def alive(self) -> None:
        if self.watchdog and time.monotonic() >= self._pinged + self.watchdog / 4:
            self._pinged = time.monotonic()
            self._send("WATCHDOG=1")
