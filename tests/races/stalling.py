"""A proxy between two Unix sockets that can go silent, as a network does when its packets vanish."""

import asyncio
import re
import shutil
import tempfile
import threading
from contextlib import suppress

IN_PIPELINE = {"execute": rb"E\0\0\0\t\0{5}(?!S)", "flush": rb"H\0\0\0\x04"}
"""Messages after which a server waits for more: an Execute that no Sync follows, and a Flush."""


class StallingProxy:
    """Stands in for a cluster's socket. With `lose`, the next answer that holds those bytes ends its connection.

    With `stall_after`, it goes silent once a client has sent something that matches, and unsets it.
    """

    def __init__(self, cluster):
        self._cluster, self.lose, self.stall_after = cluster, None, None
        self._folder = tempfile.mkdtemp(prefix="walq-proxy-")
        self._loop = asyncio.new_event_loop()
        self._flowing, self._closed = asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._flowing.set()
        listening = asyncio.start_unix_server(self._serve, f"{self._folder}/{self._cluster.socket.name}")
        self._server = self._loop.run_until_complete(listening)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()
        shutil.rmtree(self._folder)

    def url(self, direct):
        return direct.replace(str(self._cluster.folder), self._folder)

    def stall(self):
        self._loop.call_soon_threadsafe(self._flowing.clear)

    def resume(self):
        self._loop.call_soon_threadsafe(self._flowing.set)

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())
            self._server.close()

    async def _serve(self, from_client, to_client):
        with suppress(asyncio.CancelledError):
            from_server, to_server = await asyncio.open_unix_connection(self._cluster.socket)
            await asyncio.gather(self._pass(from_client, to_server, False), self._pass(from_server, to_client, True))

    async def _pass(self, reader, writer, answers):
        try:
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    await self._flowing.wait()
                    if answers and self.lose and self.lose in data:
                        self.lose = None
                        break
                    if not answers and self.stall_after and (sent := re.search(self.stall_after, data)):
                        writer.write(data[: sent.end()])
                        data, self.stall_after = data[sent.end() :], None
                        self._flowing.clear()
                        await self._flowing.wait()
                    writer.write(data)
            await self._flowing.wait()  # Not even a hang-up gets through a stall.
        finally:
            writer.close()
