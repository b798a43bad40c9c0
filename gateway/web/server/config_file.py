"""gateway.toml as `serve` reads it, and what in it cannot change without a restart."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gateway.check.config import check_files
from gateway.config.load import describe, load
from gateway.config.settings import Config, Server
from gateway.model.errors import GatewayError

# Of [server]. The database's connections, the lease and the main port are made from them once.
FIXED = (
    *("name", "listen", "workers", "state_dir", "lease_seconds"),
    *("database_url", "sql_tools_database_url", "database_timeout_seconds", "prepared_statements"),
)
# Other files may take their place. But a port keeps its kind of handshake.
FIXED_ON_OR_OFF = ("tls_cert_file", "tls_client_ca_file")


@dataclass(frozen=True, slots=True)
class Version:
    config: Config
    digest: str  # of the file's bytes, as sha256sum prints it


@dataclass(frozen=True, slots=True)
class ConfigFile:
    path: Path
    options: Mapping[str, object]  # each stands for the key of [server] with its name
    listen: str | None = None  # the option, which is judged when it is bound

    def digest(self) -> str:
        """Empty where there is no file to read, or it is a pipe, which can be read only once."""
        with suppress(OSError):
            if self.path.is_file():
                return hashlib.sha256(self.path.read_bytes()).hexdigest()
        return ""

    def read(self) -> Version:
        """With every check that needs no database."""
        while True:
            digest, config = self.digest(), load(self.path)
            if digest == self.digest():
                break
        given = {name: value for name, value in self.options.items() if value is not None}
        try:
            server = Server.model_validate(dict(config.server) | given)
        except ValidationError as error:
            raise GatewayError(f"server.{describe(error.errors()[0])}") from None
        check_files(config := config.model_copy(update={"server": server}))
        return Version(config, digest)

    def require_no_restart(self, active: Server, wanted: Server) -> None:
        fixed = [name for name in FIXED if not (name == "listen" and self.listen)]
        changes = [
            f"change server.{name}"
            for name in fixed
            if getattr(active, name) != getattr(wanted, name)
        ]
        changes += [
            f"{'add' if getattr(wanted, name) else 'remove'} server.{name}"
            for name in FIXED_ON_OR_OFF
            if bool(getattr(active, name)) != bool(getattr(wanted, name))
        ]
        if changes:
            raise GatewayError(f"It takes a restart to {' or '.join(changes)}.")
