"""The queue's totals, through the cache."""

from hashlib import sha256

from msgspec import Struct
from starlette.requests import Request

from ..client import Client, stats
from ..storage.records import GroupRecord
from ..storage.sql.reading import shape
from .cache import Cache
from .history import History, Period, summarize

MOST_CAUSES = 200
MOST_GROUPS = 200


class Cause(Struct, frozen=True):
    """The failed jobs of one task whose latest errors are like `text`. `key` stands for both in links."""

    key: str
    task: str
    text: str
    jobs: int


class Figures:
    def __init__(self, client: Client) -> None:
        self.client, self.storage, self.cache = client, client.storage, Cache()

    def stats(self) -> stats.Stats:
        counts = self.cache.get("counts", self.storage.counts)
        return stats.summarize(counts, self.storage.paused(), self.storage.now())

    def history(self, period: Period) -> History:
        return self.cache.get(period, lambda: summarize(self.storage, period))

    def causes(self) -> list[Cause]:
        return self.cache.get("causes", self._read_causes)

    def groups(self) -> list[GroupRecord]:
        return self.cache.get("groups", lambda: self.storage.groups(None, None, MOST_GROUPS))

    def stopped_groups(self) -> list[GroupRecord]:
        return self.cache.get("stopped", self.storage.stopped_groups)

    def _read_causes(self) -> list[Cause]:
        return [
            Cause(sha256(ascii((task, shape(text))).encode()).hexdigest()[:24], task, text, jobs)
            for task, text, jobs in self.storage.causes(MOST_CAUSES)
        ]


def figures_of(request: Request) -> Figures:
    figures: Figures = request.app.state.figures
    if request.method == "GET":  # Every page shows the counts, so they are read beside its own queries.
        figures.cache.begin("counts", figures.storage.counts)
    return figures
