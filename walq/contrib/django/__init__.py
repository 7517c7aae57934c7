"""A backend for Django's Tasks API. Workers name `walq.contrib.django.setup` in `modules`."""

from .backend import WalqBackend

__all__ = ["WalqBackend"]
