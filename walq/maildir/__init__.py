"""A first-in, first-out queue of JSON files in a folder, which needs no database."""

from .message import Message
from .queue import FileQueue

__all__ = ["FileQueue", "Message"]
