"""Enqueueing, reading and managing jobs."""

from .client import Client as Client
