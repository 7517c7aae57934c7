"""Sets of many tasks, as applications have them. The workers and the measuring process declare them alike.

Each function takes the handler that all its tasks call, so every job leaves its mark in the ledger.
"""

from functools import cache
from typing import Any, NamedTuple

import walq

from .systems import Handler
from .systems.walq_sqlite import as_task

NAMES = 1000
IDLE_NAMES = 200

PlainTask = walq.Task[[int, str], Any]
TenantTask = walq.Task[[int, str, int], Any]


class Mix(NamedTuple):
    grouped: list[TenantTask]
    ungrouped: list[TenantTask]
    batch: walq.Task[[int], None]


def _plain(handler: Handler, name: str, **options: Any) -> PlainTask:
    task: PlainTask = walq.task(name=f"{handler.__name__}.{name}", **options)(handler)
    return task


def _for_tenants(handler: Handler, name: str, result: bool = False, **options: Any) -> TenantTask:
    def job(number: int, payload: str, tenant: int) -> dict[str, int] | None:
        handler(number, payload)
        return {"number": number, "tenant": tenant} if result else None

    task: TenantTask = walq.task(name=f"{handler.__name__}.{name}", **options)(job)
    return task


@cache
def mix(handler: Handler) -> Mix:
    """20 tasks on 3 queues: ten in groups of limit 2, two with a rate that never binds, three urgent, one batch."""
    tasks = []
    for index in range(19):
        options: dict[str, Any] = {"max_attempts": 5, "timeout": "60s"}
        options |= {"queue": ("mail", "hooks", "default")[index % 3], "priority": 0 if index % 7 else 5}
        if index < 10:
            options |= {"group": "tenant-{tenant}", "group_limit": 2}
        if index in (9, 10):
            options["rate"] = "1000000/s"
        tasks.append(_for_tenants(handler, f"mix{index}", **options))

    @walq.batch_task(name=f"{handler.__name__}.batch", size=50, wait="100ms")
    def batch(numbers: list[int]) -> None:
        for number in numbers:
            handler(number, "")

    return Mix(tasks[:10], tasks[10:], batch)


@cache
def varied(handler: Handler) -> list[TenantTask]:
    """60 tasks on 7 queues. The features repeat at different periods, so that they meet in many combinations."""
    tasks = []
    for index in range(60):
        options: dict[str, Any] = {"queue": f"queue{index % 7}", "priority": (0, 0, 0, 3, -2)[index % 5]}
        if limit := (1, 5, "unlimited", None)[index % 4]:
            options |= {"group": f"{limit}-{{tenant}}", "group_limit": limit}
        if index % 9 == 1:
            options |= {"rate": "100000/m", "rate_key": "tenant-{tenant}"}
        if index % 11 < 2:
            options["unique"] = "{number}"
        tasks.append(_for_tenants(handler, f"varied{index}", result=index % 3 == 2, **options))
    return tasks


@cache
def named(handler: Handler) -> list[PlainTask]:
    """Tasks that differ only in name."""
    return [_plain(handler, f"name{index}") for index in range(NAMES)]


@cache
def idle(handler: Handler) -> list[PlainTask]:
    """Tasks whose jobs will not be allowed to start. The handler's own task is declared beside them."""
    as_task(handler)
    return [_plain(handler, f"idle{index}") for index in range(IDLE_NAMES)]


@cache
def rationed(handler: Handler) -> PlainTask:
    """A task whose first job spends its rate. The handler's own task is declared beside it."""
    as_task(handler)
    return _plain(handler, "rationed", rate="1/7d")
