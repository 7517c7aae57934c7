"""Who may use the files of a queue: its owner, and the group of a folder that is marked for sharing."""

import os
import stat


def share(path: str, mode: int) -> None:
    """A setgid folder is meant for its group, so there a new file gets `mode` whatever this program's umask."""
    now = stat.S_IMODE(os.stat(path).st_mode)
    if os.stat(os.path.dirname(path)).st_mode & stat.S_ISGID and now | mode != now:
        os.chmod(path, now | mode)
