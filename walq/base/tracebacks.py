"""Any exception at all, as text that can be stored."""

import traceback

_CAUSE_CHARACTERS = 2000
_TRACEBACK_CHARACTERS = 32_000


def storable(text: str, limit: int = _CAUSE_CHARACTERS) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def describe(error: BaseException, hidden: tuple[str, ...] = ()) -> tuple[str, str]:
    """The cause and the traceback, less its first frames in the `hidden` folders."""
    cause, trace = type(error).__name__, ""
    try:
        cause += f": {text}" if (text := str(error)) else ""
    except BaseException:
        cause += ": <its text cannot be printed>"
    try:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(hidden):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        trace = cause
    return storable(cause), storable(trace, _TRACEBACK_CHARACTERS)
