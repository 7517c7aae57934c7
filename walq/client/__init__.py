"""Enqueueing, reading and managing jobs."""

from .client import Client

__all__ = ["Client"]
