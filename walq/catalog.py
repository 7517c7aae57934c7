"""A task as others see it without its code, and how its options place a new job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from .errors import InvalidArguments, InvalidOption
from .options import RUN_OPTIONS, TEMPLATED, Meta, Options
from .storage.records import SKIPS_FAILED, STOPS_AT_FAILURE, Batch, JobRecord, NewJob, Placement
from .templates import Template

_decode = msgspec.json.Decoder().decode


class Definition(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """What workers publish about a task. `parameters` is None where any name will do."""

    name: str
    options: Options = Options()
    parameters: tuple[str, ...] | None = None
    defaults: dict[str, Any] = {}
    schema: dict[str, Any] | None = None
    batch: Batch | None = None
    known: bool = True
    """False for the stand-in of a task that no worker has published."""

    @staticmethod
    def read(stored: str) -> Definition:
        return msgspec.json.decode(stored, type=Definition)

    def templates(self) -> dict[str, Template]:
        """The task's templates by option. Raises InvalidOption for one that names no parameter."""
        found = {}
        for option in TEMPLATED:
            if (text := getattr(self.options, option)) is not None:
                try:
                    found[option] = Template(text, self.parameters)
                except ValueError as error:
                    raise InvalidOption(f"{self.name}: {option}: {error}") from None
        return found

    def shared_rate_key(self) -> str:
        """The rate key of the jobs that carry none of their own."""
        template = self.templates().get("rate_key")
        return template.fill({}) if template and not template.varies else self.name

    def validate(self, arguments: str) -> None:
        """Check arguments against the published schema."""
        if self.schema is None:
            return
        import jsonschema

        if (validator := self.__dict__.get("validator")) is None:
            draft = jsonschema.Draft202012Validator
            validator = self.__dict__["validator"] = draft(self.schema, format_checker=draft.FORMAT_CHECKER)
        if error := jsonschema.exceptions.best_match(validator.iter_errors(_decode(arguments))):
            raise InvalidArguments(f"{self.name}: arguments: {error.message:.200} - at `{error.json_path}`")


def _ordered(task: str, options: Options, using: Mapping[str, Any]) -> int:
    if not options.ordered or ("group" in using and options.group is None and not using.get("ordered")):
        return 0
    if options.group is None:
        raise InvalidOption(f"{task}: ordered needs a group to keep in order; add group=")
    if options.group_limit != 1 and ("group_limit" in using or "ordered" not in using):
        raise InvalidOption(f"{task}: an ordered group runs one job at a time; leave group_limit out")
    return STOPS_AT_FAILURE if options.ordered is True else SKIPS_FAILED


def _placing(using: Mapping[str, Any]) -> dict[str, Any]:
    """The options that place a job, less those that its enqueue has settled for good."""
    settled = {*RUN_OPTIONS, "delay", "run_at", "after", "after_any"}
    timed = {"delay": 0.0} if using.keys() & {"delay", "run_at"} else {}
    return {option: value for option, value in using.items() if option not in settled} | timed


class Recipe:
    """A task's options with those of one `.using()` laid over them, ready to turn arguments into jobs."""

    __slots__ = ("_defaults", "_keys", "_meta", "_run_options", "_templates", "placement")

    def __init__(self, task: Definition, templates: Mapping[str, Template], using: Mapping[str, Any]) -> None:
        options = task.options.updated(using)
        if options.run_at is not None and using.get("delay"):
            raise InvalidOption(f"{task.name}: give delay or run_at, not both")
        if options.debounce is not None:
            if options.unique is None:
                raise InvalidOption(f"{task.name}: debounce needs a unique key; add unique=")
            if options.unique_while == "kept" or using.get("unique_while") == "unfinished":
                raise InvalidOption(f'{task.name}: debounce implies unique_while="waiting"; leave it out')
        ordered = _ordered(task.name, options, using)
        self.placement = Placement(
            task=task.name,
            queue=options.queue,
            priority=options.priority,
            delay=options.delay + (options.debounce or 0.0),
            run_at=options.run_at,
            ttl=options.ttl,
            group_limit=1 if ordered else options.group_limit,
            unique_while="waiting" if options.debounce else options.unique_while,
            debounce=options.debounce is not None,
            after=options.after,
            after_any=options.after_any,
            ordered=ordered,
            batch=task.batch is not None,
            provisional=not task.known,
        )
        self._defaults = task.defaults
        self._keys = {option: using[option] for option in TEMPLATED if using.get(option)}
        # A rate key that does not vary follows the deployed code, so the job need not carry it.
        self._templates = {
            option: template
            for option, template in templates.items()
            if option not in using and (template.varies or option != "rate_key")
        }
        self._run_options = {option: using[option] for option in RUN_OPTIONS if option in using}
        if not task.known:
            self._run_options["using"] = _placing(using)
        self._meta = self._encode_meta({}) if self._run_options else None

    @classmethod
    def place(cls, task: Definition, job: JobRecord) -> NewJob:
        """A provisional job as it would have been enqueued, had its task been known. Raises InvalidOption."""
        meta = Meta.read(job.meta)
        placed = cls(task, task.templates(), meta.using or {}).job(job.args)
        rest = msgspec.structs.replace(meta, using=None)
        kept = None if rest == Meta() else msgspec.json.encode(rest).decode()
        return msgspec.structs.replace(placed, meta=kept)

    def _encode_meta(self, headers: dict[str, str]) -> str:
        return msgspec.json.encode(Meta(**self._run_options, headers=headers)).decode()

    def job(self, arguments: str, headers: dict[str, str] | None = None) -> NewJob:
        meta = self._encode_meta(headers) if headers else self._meta
        keys = self._keys
        if self._templates:
            keys, values = dict(keys), self._defaults | _decode(arguments)
            for option, template in self._templates.items():
                try:
                    keys[option] = template.fill(values)
                except ValueError as error:
                    raise InvalidOption(f"{self.placement.task}: {option}: {error}") from None
        if not keys:
            return NewJob(self.placement, arguments, meta)
        return NewJob(self.placement, arguments, meta, **keys)
