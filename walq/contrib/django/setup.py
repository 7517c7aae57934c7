"""Importing this module, by naming it in `modules`, makes a worker ready for Django."""

import logging
import os
from collections.abc import Iterator

from ...client.default import get_client
from ...errors import ConfigError
from ...runtime.current import CurrentJob
from ...runtime.hooks import middleware, on_worker_start
from .api import apps, connection_created, django, settings
from .connections import close_stale, replace_if_dead
from .tasks import discover

if not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
    raise ConfigError(
        "Django's settings are unknown; set DJANGO_SETTINGS_MODULE, or first name the module that sets it, "
        f'like modules = ["mysite.wsgi", "{__name__}"]'
    )
connection_created.connect(replace_if_dead)
if not apps.ready:
    django.setup()
discover()


@on_worker_start
def quieten() -> None:
    """With DEBUG, Django's stock console handler prints its two lines for each task, whatever the root's level."""
    if not {"django", "django.tasks"} & set(settings.LOGGING.get("loggers", ())):
        level = logging.getLevelNamesMapping()[get_client().config.log.level.upper()]
        if level > logging.INFO:
            logging.getLogger("django.tasks").setLevel(level)


@middleware
def fresh_connections(_: CurrentJob) -> Iterator[None]:
    close_stale()
    try:
        yield
    finally:
        close_stale()
