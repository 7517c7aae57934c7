"""A web dashboard for one queue, as an ASGI app. `walq dashboard` serves it; `create_app` makes one to mount."""

from ..extras import require

with require("dashboard"):
    from .app import create_app

__all__ = ["create_app"]
