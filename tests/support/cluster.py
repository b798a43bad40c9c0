"""A stand-alone PostgreSQL server on loopback, to be killed, restarted and failed over.

with Cluster() as primary, primary.standby() as standby:
    primary.kill()
    standby.promote()
"""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from gateway.store.embedded import binaries
from gateway.store.embedded.account import open_to_all, server_account
from gateway.store.embedded.programs import ENVIRONMENT, copy_server
from tests.support import kept
from tests.support.ports import ReservedPort
from tests.support.sql import rows

USER = "postgres"
PATIENCE_SECONDS = 120
_PASSWORD = secrets.token_hex(16)


class Cluster:
    """`programs` is a bin folder, by default the embedded server's. `settings` are PostgreSQL's.

    With `faketime`, the path of libfaketime, `set_clock` steps the server's clock.
    """

    def __init__(self, programs=None, faketime=None, **settings):
        self._faketime = faketime
        self.programs = Path(programs or binaries())
        self.settings = settings
        self.password = _PASSWORD
        self.last_away = 0.0  # when `start` or `promote` last found it not ready
        self._primary = None
        self._process = None
        self._account = server_account()
        self._reserved = ReservedPort()
        self.port = self._reserved.number
        # Not pytest's folder: when we are root, the server's account cannot enter that.
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))
        self.data, self.log = self.folder / "data", self.folder / "log"
        self._server_programs = self.programs

    def __enter__(self):
        try:
            self.set_clock(0)
            self._create()
            self.start()
            if self._primary:
                self._primary._wait_for_us()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def url(self, database="postgres", port=None):
        """Give `port` to go through a relay or a pooler."""
        address = f"127.0.0.1:{port or self.port}"
        return f"postgresql://{USER}:{self.password}@{address}/{database}?sslmode=disable"

    def sql(self, query, parameters=None, database="postgres"):
        return rows(self.url(database), query, parameters)

    def start(self):
        """Return once it takes connections, which is after any crash recovery."""
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            # Files in the data folder, so that kill -9 leaves nothing in /dev/shm.
            "dynamic_shared_memory_type": "mmap",
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        self._process = self._spawn("postgres", "-D", self.data, *options)
        self._until("SELECT true")

    def set_clock(self, offset_seconds):
        """From the machine's own."""
        (new := self.folder / "clock.new").write_text(f"{offset_seconds:+}")
        new.chmod(0o644)
        new.replace(self.folder / "clock")

    def stop(self):
        """A clean shutdown, which ends open sessions."""
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(PATIENCE_SECONDS)
            self._process = None

    def cpu_seconds(self):
        """Of the whole server. The postmaster's times include those of children that have ended."""
        postmaster = psutil.Process(self._process.pid)
        seconds = 0.0
        for child in postmaster.children():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
        return seconds + sum(postmaster.cpu_times()[:4])

    def kill(self):
        """kill -9 of every process of the server."""
        if self._process and self._process.poll() is None:
            # Stopped first, so that it starts no child that the list would miss.
            self._process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            children = psutil.Process(self._process.pid).children()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            # A child that is still attached to the shared memory would block the next start.
            while any(map(_alive, children)):
                time.sleep(0.005)
            self._process.kill()
            self._process.wait()
        self._process = None

    def restart(self):
        self.stop()
        self.start()

    def standby(self):
        """A synchronous standby, to be entered. From then on our commits wait for it."""
        standby = Cluster(self.programs, **self.settings)
        standby._primary = self
        return standby

    def stall_replication(self):
        """Keep all further commits from the standby, until `kill`. They wait meanwhile."""
        for (pid,) in self.sql("SELECT pid FROM pg_stat_replication"):
            os.kill(pid, signal.SIGSTOP)

    def promote(self):
        self.sql("SELECT pg_promote(wait => false)")
        self._until("SELECT NOT pg_is_in_recovery()")

    def close(self):
        # An immediate shutdown gives back the System V segment, which kill -9 would leak.
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        self.kill()
        self._free_shared_memory()
        self._reserved.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _create(self):
        if self._account:
            os.chown(self.folder, -1, self._account.gid)
            self.folder.chmod(0o710)
            if self.programs == binaries() and not open_to_all(self.programs / "postgres"):
                self._server_programs = copy_server(self.folder / "programs")
        self.data.mkdir(mode=0o700)
        if self._primary:
            backup = [self.programs / "pg_basebackup", "--dbname", self._primary.url()]
            options = ["--pgdata", self.data, "--checkpoint=fast", "--no-sync", "--no-manifest"]
            subprocess.run([*backup, *options, "--write-recovery-conf"], check=True)
            self._give(self.data)
            return
        if self.programs != binaries():
            self._initdb()
        elif (pristine := kept.folder() / "cluster").exists():
            subprocess.run(["cp", "-Rp", f"{pristine}/.", self.data], check=True)
        else:
            # Hashing the password 4,096 times is half of what a connection costs.
            self._initdb("--set=scram_iterations=1")
            with tempfile.TemporaryDirectory(dir=kept.folder()) as folder:
                subprocess.run(["cp", "-Rp", self.data, folder], check=True)
                with suppress(OSError):  # another thread was first
                    Path(folder, "data").rename(pristine)

    def _initdb(self, *options):
        password = self.folder / "password"
        password.write_text(self.password)
        self._give(self.data, password)
        options += ("--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync")
        initdb = self._spawn("initdb", "-D", self.data, "-U", USER, "--pwfile", password, *options)
        assert initdb.wait() == 0, self.log.read_text()

    def _wait_for_us(self):
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        self._until("SELECT EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync')")
        # It is the checkpointer that makes commits wait, once it has read the setting.
        self.sql("CHECKPOINT")
        [(written,)] = self.sql("SELECT pg_current_wal_flush_lsn()")
        self._until(f"SELECT bool_or(flush_lsn >= '{written}') FROM pg_stat_replication")

    def _free_shared_memory(self):
        with suppress(OSError, IndexError):
            segment = (self.data / "postmaster.pid").read_text().splitlines()[6].split()[1]
            subprocess.run(["ipcrm", "-m", segment], capture_output=True)

    def _give(self, *paths):
        for path in paths if self._account else ():
            self._account.give(path)

    def _spawn(self, program, *arguments):
        account = self._account
        drop = {"user": account.uid, "group": account.gid, "extra_groups": []} if account else {}
        faked = {
            "LD_PRELOAD": str(self._faketime),
            "FAKETIME_TIMESTAMP_FILE": str(self.folder / "clock"),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [self._server_programs / program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**ENVIRONMENT, **(faked if self._faketime and program == "postgres" else {})},
                **drop,
            )

    def _until(self, query):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            asked = time.time()
            with suppress(psycopg.OperationalError):
                if self.sql(query)[0][0]:
                    return
            self.last_away = asked
            time.sleep(0.02)
        raise AssertionError(f"never true: {query}\n{self.log.read_text()[-2000:]}")


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
