"""The temporary folder for what cannot live beside the data.

A socket's path holds about 100 bytes, and the server's account must reach the programs by name.
"""

import os
import secrets
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gateway.store.embedded.account import Account, open_to_all
from gateway.store.embedded.errors import EmbeddedError
from gateway.store.embedded.layout import Layout, private
from gateway.store.embedded.programs import binaries, copy_server

PORT = 5432  # Only names the socket file.
NOEXEC = getattr(os, "ST_NOEXEC", 0)  # Linux only.
# TMPDIR comes last: it may be long, or vanish with the login that started the server.
PARENTS = ("/tmp", "/var/tmp", os.environ.get("TMPDIR", "/tmp"))


@dataclass(frozen=True)
class Runtime:
    folder: Path

    @classmethod
    def choose(cls, layout: Layout) -> Self:
        """Pick a new name, and record it for the other users."""
        usable = [Path(parent).absolute() for parent in PARENTS if os.access(parent, os.W_OK)]
        if not usable:
            raise EmbeddedError(
                "PostgreSQL's socket needs a writable /tmp or /var/tmp. "
                "Provide one, or set TMPDIR to a folder with a short path."
            )
        # It may have to hold programs.
        parent = min(usable, key=lambda folder: os.statvfs(folder).f_flag & NOEXEC)
        folder = parent / (_prefix(layout) + secrets.token_hex(6))
        with open(layout.runtime_record, "wb", opener=private) as record:
            record.write(bytes(folder))
        return cls(folder)

    @classmethod
    def recorded(cls, layout: Layout) -> Self | None:
        try:
            folder = Path(os.fsdecode(layout.runtime_record.read_bytes()))
        except FileNotFoundError:
            return None
        return cls(folder) if folder.name.startswith(_prefix(layout)) else None

    @property
    def socket(self) -> Path:
        return self.folder / "socket" / f".s.PGSQL.{PORT}"

    def programs(self, account: Account | None) -> Path:
        """A bin folder that the server's account can reach."""
        if account is None or open_to_all(binaries() / "postgres"):
            return binaries()
        self._make(account)
        return copy_server(self.folder / "programs")

    def clear_socket(self, account: Account | None) -> None:
        self._make(account)
        shutil.rmtree(self.socket.parent, ignore_errors=True)
        self.socket.parent.mkdir(mode=0o700)
        if account:
            account.give(self.socket.parent)

    def remove(self) -> None:
        if self._is_ours():
            shutil.rmtree(self.folder)

    def _make(self, account: Account | None) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if not self._is_ours():
            raise EmbeddedError(
                f"{self.folder} has been replaced by another user. "
                "Stop every gateway process that uses this state folder, then start again."
            )
        if account:
            os.chown(self.folder, -1, account.gid)
            self.folder.chmod(0o710)

    def _is_ours(self) -> bool:
        try:
            status = self.folder.lstat()
        except FileNotFoundError:
            return False
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _prefix(layout: Layout) -> str:
    # The inode stops a copy of the state folder from taking over the original's socket.
    status = layout.home.stat()
    return f"effect-gateway-{status.st_dev:x}-{status.st_ino:x}-"
