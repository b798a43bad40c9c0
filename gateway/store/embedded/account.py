"""Who the server runs as when we are root, which PostgreSQL refuses to be."""

import grp
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gateway.store.embedded.errors import EmbeddedError

# Neither Debian nor systemd hands these out, and a container's usual 65,536 ids include them.
SPARE_GROUP_IDS = range(65520, 65532)


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    def give(self, path: Path) -> None:
        """Make a file or a tree this account's."""
        if path.stat().st_uid == self.uid:
            return
        # The top goes last, so that an interrupted handover is done again.
        for _, folders, files, parent in os.fwalk(path) if path.is_dir() else ():
            for name in folders + files:
                os.chown(name, self.uid, self.gid, dir_fd=parent, follow_symlinks=False)
        os.chown(path, self.uid, self.gid)


def server_account() -> Account | None:
    """The account to drop to, or None for an ordinary user, whose server is simply their own.

    It is `nobody` in a group that has no other member. The group opens the socket folder to the
    server alone, and stops other processes of `nobody` from tracing it or entering its folders
    through /proc, both of which need the user and the group to match.
    """
    if os.geteuid() != 0:
        return None
    taken = {group.gr_gid for group in grp.getgrall()}
    try:
        return Account(pwd.getpwnam("nobody").pw_uid, min(set(SPARE_GROUP_IDS) - taken))
    except (KeyError, ValueError):
        raise EmbeddedError(
            "PostgreSQL cannot run as root, and there is no user `nobody` or no spare group id "
            "to run it under. Run the gateway as an ordinary user."
        ) from None


def open_to_all(path: Path) -> bool:
    """Whether any account can enter this folder, or run this program."""
    return all(step.stat().st_mode & stat.S_IXOTH for step in (path, *path.parents))


@contextmanager
def shortcut(folder: Path) -> Iterator[tuple[int, str]]:
    """A descriptor, and a path to the folder for a child that inherits it.

    On Linux the path is short and skips the parents, which the child may not be allowed to enter.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        link = Path(f"/proc/self/fd/{descriptor}")
        yield descriptor, str(link if link.exists() else folder)
    finally:
        os.close(descriptor)
