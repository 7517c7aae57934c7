"""Importing this module, by naming it in `modules`, makes a worker ready for Django."""

import os
from collections.abc import Iterator

from ...current import CurrentJob
from ...errors import ConfigError
from ...hooks import middleware
from .api import apps, django, settings
from .connections import close_stale
from .tasks import discover

if not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
    raise ConfigError(
        "Django's settings are unknown; set DJANGO_SETTINGS_MODULE, or first name the module that sets it, "
        f'like modules = ["mysite.wsgi", "{__name__}"]'
    )
if not apps.ready:
    django.setup()
discover()


@middleware
def fresh_connections(_: CurrentJob) -> Iterator[None]:
    close_stale()
    try:
        yield
    finally:
        close_stale()
