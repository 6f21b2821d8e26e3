"""Throwaway database servers on loopback, for tests and benchmarks."""

import asyncio
import atexit
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
PASSWORD = "p@ss/w:rd%"
ENCODED_PASSWORD = "p%40ss%2Fw%3Ard%25"
_PORTS_PER_PROCESS = 200


class MissingServer(Exception):
    """Its program is not installed."""


def find_program(*names):
    folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    path = os.pathsep.join([os.environ.get("PATH", ""), *folders, "/usr/sbin"])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    raise MissingServer(f"{names[0]} is not installed")


@cache
def _own_ports():
    """A block that no other test process picks from, since this one holds its first port.

    It is below the range that outgoing connections use, so a port is still free after a restart.
    """
    for first in range(10_000, 32_000, _PORTS_PER_PROCESS):
        with suppress(OSError):
            holder = socket.create_server(("127.0.0.1", first))
            atexit.register(holder.close)
            return itertools.cycle(range(first + 1, first + _PORTS_PER_PROCESS))
    raise OSError("no block of ports is free")


def free_port():
    for port in itertools.islice(_own_ports(), _PORTS_PER_PROCESS):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self, folder, durable):
        self.folder = folder
        self.durable = durable
        self.port = free_port()
        self.process = None
        self.tls_options = []
        self._numbers = itertools.count()
        # None of these servers will run as root.
        self.account = {"user": "nobody", "cwd": folder} if IS_ROOT else {"cwd": folder}
        if IS_ROOT:
            shutil.chown(folder, "nobody")

    def launch(self, *command, wait=False):
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, **self.account
            )
        if wait and process.wait():
            raise RuntimeError(f"{command[0]} failed: {(self.folder / 'log').read_text()[-2000:]}")
        return process

    def use_tls(self):
        """With a self-signed certificate for the address 127.0.0.1."""
        self.certificate, key = self.folder / "certificate.pem", self.folder / "key.pem"
        self.launch(
            *(find_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"),
            *("-subj", "/CN=perdure", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-out", self.certificate, "-keyout", key),
            wait=True,
        )
        self.tls_options = [flag.format(self.certificate, key) for flag in self.tls_flags]

    def start(self):
        self.process = self.launch(*self.command(), *self.tls_options)
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.sql("SELECT 1")
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((self.folder / "log").read_text()[-2000:]) from error
                time.sleep(0.05)

    def stop(self):
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self):
        """As after a crash: no clean shutdown."""
        self.stop()
        self.start()

    def sql(self, statement, database=None):
        """The rows of one statement, run as the administrator. Callable beside a running loop."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: asyncio.run(self.query(statement, database))).result()

    def new_database(self):
        name = f"db{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.sql(f"DROP DATABASE {url.rpartition('/')[2]}{self.force}")


class Postgres(Server):
    stop_signal = signal.SIGQUIT
    force = " WITH (FORCE)"
    tls_flags = ("--ssl=on", "--ssl_cert_file={0}", "--ssl_key_file={1}")

    def set_up(self):
        self.programs = Path(find_program("initdb")).resolve().parent
        (self.folder / "password").write_text(PASSWORD)
        self.launch(
            *(self.programs / "initdb", "-D", "data", "-U", "perdure", "-E", "UTF8", "--no-sync"),
            *("--pwfile=password", "--auth-host=md5", "--auth-local=trust"),
            wait=True,
        )

    def command(self):
        return [
            *(self.programs / "postgres", "-D", "data", "-p", self.port, "-k", self.folder),
            *("-h", "127.0.0.1", *([] if self.durable else ["-c", "fsync=off"])),
        ]

    def url(self, name):
        return f"postgresql://perdure:{ENCODED_PASSWORD}@127.0.0.1:{self.port}/{name}"

    def sessions(self, name):
        """The ids of the connections to a database."""
        sql = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND datname"
        return [pid for (pid,) in self.sql(f"{sql} = '{name}'")]

    def drop_connections(self, name):
        self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")

    async def query(self, statement, database):
        import asyncpg

        connection = await asyncpg.connect(self.url(database or "postgres"), statement_cache_size=0)
        try:
            return [tuple(row) for row in await connection.fetch(statement)]
        finally:
            await connection.close()


class PgBouncer(Postgres):
    """In transaction mode, in front of a PostgreSQL server."""

    stop_signal = signal.SIGTERM

    def __init__(self, folder, behind):
        super().__init__(folder, behind.durable)
        self.behind = behind

    def set_up(self):
        self.program = find_program("pgbouncer")
        (self.folder / "users").write_text(f'"perdure" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.behind.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = md5\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 4\nserver_round_robin = 1\nserver_login_retry = 1\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def new_database(self):
        return self.url(self.behind.new_database().rpartition("/")[2])

    def drop_database(self, url):
        self.behind.drop_database(url)


class Mysql(Server):
    """MariaDB, or the `mysqld` that PERDURE_TEST_MYSQLD names."""

    stop_signal = signal.SIGKILL
    force = ""
    tls_flags = ("--ssl-cert={0}", "--ssl-key={1}")

    def set_up(self):
        self.program = os.environ.get("PERDURE_TEST_MYSQLD") or find_program("mariadbd", "mysqld")
        version = subprocess.run([self.program, "--version"], capture_output=True, text=True).stdout
        self.is_mariadb = "MariaDB" in version
        self.socket = self.folder / "socket"
        (self.folder / "init.sql").write_text(
            f"CREATE USER IF NOT EXISTS perdure@'%' IDENTIFIED BY '{PASSWORD}';\n"
            # Not the right to write to a read-only server, which a failover takes away.
            "GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, INDEX, ALTER "
            "ON *.* TO perdure@'%';\n"
        )
        data = f"--datadir={self.folder}/data"
        if self.is_mariadb:
            program = find_program("mariadb-install-db")
            options = "--auth-root-authentication-method=normal", "--skip-test-db"
            self.launch(program, "--no-defaults", data, *options, wait=True)
        else:
            self.launch(self.program, "--no-defaults", data, "--initialize-insecure", wait=True)

    def command(self):
        return [
            *(self.program, "--no-defaults", f"--datadir={self.folder}/data"),
            *(f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.socket}"),
            f"--init-file={self.folder}/init.sql",
            "--default-time-zone=+05:30",  # so that nothing can count on UTC
            *([] if self.is_mariadb else ["--mysqlx=OFF", "--skip-log-bin"]),
            # Tests make a database each, which is much quicker in the shared tablespace.
            *([] if self.durable else ["--innodb-file-per-table=0"]),
            *([] if self.durable or not self.is_mariadb else ["--debug-no-sync"]),
        ]

    def url(self, name):
        return f"mysql://perdure:{ENCODED_PASSWORD}@127.0.0.1:{self.port}/{name}"

    def sessions(self, name):
        rows = self.sql(f"SELECT id FROM information_schema.processlist WHERE db = '{name}'")
        return [number for (number,) in rows]

    def drop_connections(self, name):
        from asyncmy.errors import MySQLError

        for number in self.sessions(name):
            with suppress(MySQLError):  # it has closed meanwhile
                self.sql(f"KILL {number}")

    async def query(self, statement, database):
        import asyncmy

        connection = await asyncmy.connect(
            unix_socket=str(self.socket), user="root", database=database, autocommit=True
        )
        try:
            async with connection.cursor() as cursor:
                await cursor.execute(statement)
                return list(await cursor.fetchall())
        finally:
            await connection.ensure_closed()


@contextmanager
def running_server(kind, *, durable=True, behind=None, tls=False):
    """A "postgresql", a "mysql", or a "pgbouncer" with the server that is `behind` it.

    Unless `durable`, it skips syncs that only a power cut would miss.
    """
    with tempfile.TemporaryDirectory(prefix=f"perdure-{kind}-") as name:
        if kind == "pgbouncer":
            server = PgBouncer(Path(name), behind)
        else:
            server = {"postgresql": Postgres, "mysql": Mysql}[kind](Path(name), durable)
        try:
            server.set_up()
            if tls:
                server.use_tls()
            server.start()
            yield server
        finally:
            server.stop()
