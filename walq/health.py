"""The checks of `walq doctor`, under their public name."""

from .inspect.health import examine as examine
