"""dramatiq on a Redis server of its own."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import dramatiq
import redis
from dramatiq.brokers.redis import RedisBroker

from ..handlers import PAYLOAD
from . import Handler, System, Workers, script

PREFETCH = 100
_BOOT = 10.0


class Dramatiq(System):
    distribution = package = "dramatiq"
    settings = (
        "Redis on a Unix socket with appendonly yes, appendfsync always and no snapshots; no middleware; as many "
        f"threads as walq runs jobs at once; prefetch {PREFETCH}; polling at least every 10 ms, except in the idle "
        "cases, where its slower default costs it less and the Redis server is not counted"
    )

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._socket, self._stack = os.path.join(folder, "redis.sock"), ExitStack()
        self._redis = redis.Redis.from_url(f"unix://{self._socket}")
        self._broker = RedisBroker(client=self._redis, middleware=[])  # type: ignore[no-untyped-call]

    def open(self) -> None:
        log = os.path.join(self.folder, "redis.log")
        command = ["redis-server", "--port", "0", "--unixsocket", self._socket, "--unixsocketperm", "700"]
        command += ["--dir", self.folder, "--logfile", log, "--save", ""]
        command += ["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"]
        server = self._stack.enter_context(subprocess.Popen(command))
        self._stack.callback(server.kill)
        deadline = time.monotonic() + _BOOT
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(redis.ConnectionError):
                self._redis.ping()
                return
            time.sleep(0.01)
        with open(log) as file:
            raise OSError(f"redis-server did not start\n{file.read()}")

    def declare(self, handler: Handler) -> object:
        self.enqueuer(handler)
        dramatiq.set_broker(self._broker)
        return self._broker

    def command(self, workers: Workers, module: str) -> list[str]:
        command = ["env", f"dramatiq_queue_prefetch={PREFETCH}"] + ["dramatiq_worker_timeout=10"] * workers.eager
        command += [script("dramatiq"), f"{module}:app"]
        command += [f"--processes={workers.processes}", f"--threads={workers.concurrency}"]
        return command + ["--skip-logging"] * workers.quiet

    def enqueuer(self, handler: Handler) -> Callable[[int, str], object]:
        actor = self._broker.actors.get(handler.__name__) or dramatiq.actor(broker=self._broker)(handler)
        return actor.send

    def fill(self, handler: Handler, numbers: range) -> None:
        enqueue = self.enqueuer(handler)
        self._redis.config_set("appendfsync", "no")  # dramatiq has no bulk enqueue, and this is never timed.
        for number in numbers:
            enqueue(number, PAYLOAD)
        self._redis.config_set("appendfsync", "always")

    def unfinished(self) -> int:
        return int(self._broker.do_qsize("default"))

    def close(self) -> None:
        with self._stack:
            self._redis.close()


SYSTEM = Dramatiq
