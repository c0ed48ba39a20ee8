"""Real servers on loopback, for the tests and the benchmark."""

import atexit
import contextlib
import fcntl
import itertools
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

TENURE = os.environ["TENURE_BIN"]

_PORTS = itertools.count(20_000)
_TAKEN = contextlib.ExitStack()
atexit.register(_TAKEN.close)


def wait_until(what: str, look: Callable[[], T | None], limit: float = 60) -> T:
    """Gives the first thing that `look` finds."""
    deadline = time.monotonic() + limit
    while not (found := look()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return found


def free_port() -> int:
    """Takes a port by the Rust tests' rule, a locked file, so that both can run at once."""
    folder = Path(tempfile.gettempdir(), f"tenure-test-ports-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    while True:
        port = next(_PORTS)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held, socket.socket() as probe:
            file = held.enter_context((folder / str(port)).open("w"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            probe.bind(("127.0.0.1", port))
            _TAKEN.push(held.pop_all())
            return port


def output(*command: object) -> str:
    """What a command prints, whether or not it succeeds."""
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout


class Server:
    def __init__(self, port: int, folder: Path, command: list[object]) -> None:
        self.port, self.address = port, f"127.0.0.1:{port}"
        self._folder, self._command = folder, list(map(str, command))
        self.start()

    def start(self) -> None:
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return (self._folder / "log").read_text()


class Fleet(contextlib.ExitStack):
    """Servers that share a temporary directory, and end with a `with`."""

    def __init__(self) -> None:
        super().__init__()
        self.dir = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tenure-test-")))

    def folder(self, port: int) -> Path:
        (self.dir / str(port)).mkdir(exist_ok=True)
        return self.dir / str(port)

    def add(self, port: int, *command: object) -> Server:
        server = Server(port, self.folder(port), list(command))
        self.callback(server.kill)
        return server


def addresses(servers: list[Server]) -> str:
    return ",".join(server.address for server in servers)


class Cluster:
    """Tenure nodes, with the ids 1, 2, ..."""

    def __init__(self, fleet: Fleet, size: int) -> None:
        ports = dict(enumerate((free_port() for _ in range(size)), 1))
        peers = ",".join(f"{id}=127.0.0.1:{port}" for id, port in ports.items())
        serve = [TENURE, "serve", "--dir=data", f"--peers={peers}"]
        self.nodes = [
            fleet.add(port, *serve, f"--id={id}", f"--listen=127.0.0.1:{port}")
            for id, port in ports.items()
        ]
        self.url = f"tenure://{addresses(self.nodes)}"
        self.leader()

    def leader(self) -> Server:
        """Waits for a quorum."""

        def look() -> int | None:
            status = json.loads(output(TENURE, "--url", self.url, "status", "--json") or "{}")
            return status["leader"] if status.get("quorum") else None

        return self.nodes[wait_until("a leader", look) - 1]


def secured(fleet: Fleet) -> Server:
    """One node, as `tenure init` sets it up in the fleet's folder `tenure-cluster`."""
    port = free_port()
    init = [TENURE, "init", f"127.0.0.1:{port}"]
    subprocess.run(init, cwd=fleet.dir, check=True, capture_output=True)
    config = f"--config={fleet.dir}/tenure-cluster/node-1/tenure.toml"
    node = fleet.add(port, TENURE, "serve", config, f"--listen=127.0.0.1:{port}")
    wait_until(
        "a leader",
        lambda: '"quorum":true' in output(TENURE, config, "status", "--json").replace(" ", ""),
    )
    return node


def certificates(folder: Path) -> str:
    """Writes an authority, and a certificate for both ends. Gives the URL options for them."""
    common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for terms in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{common} {terms}".split(), cwd=folder, check=True, capture_output=True)
    return "&".join(f"{name}={folder}/{name}.pem" for name in ("ca", "cert", "key"))


def _redis_flags(fleet: Fleet, port: int, tls: bool) -> list[object]:
    if not tls:
        return ["--bind", "127.0.0.1", "--port", port]
    files = {"ca-cert": "ca", "cert": "cert", "key": "key"}.items()
    flags = [it for flag, name in files for it in (f"--tls-{flag}-file", fleet.dir / f"{name}.pem")]
    peers = ["--tls-replication", "yes", "--tls-cluster", "yes"]
    return ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, *flags, *peers]


def redis(fleet: Fleet, *flags: object, tls: bool = False) -> Server:
    port = free_port()
    server = fleet.add(port, "redis-server", "--save", "", *_redis_flags(fleet, port, tls), *flags)
    wait_until("Redis", lambda: "Ready to accept" in server.log())
    return server


def redis_sentinel(fleet: Fleet, tls: bool) -> Server:
    """A Sentinel that knows one primary, as "main"."""
    primary, port = redis(fleet, tls=tls), free_port()
    file = fleet.folder(port) / "sentinel.conf"
    file.write_text(f"sentinel monitor main 127.0.0.1 {primary.port} 1\n")
    sentinel = fleet.add(port, "redis-sentinel", file, *_redis_flags(fleet, port, tls))
    wait_until("the Sentinel", lambda: "+monitor" in sentinel.log())
    return sentinel


def redis_cluster(fleet: Fleet, tls: bool) -> Server:
    """A Cluster of one node."""
    flags = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"]
    node = redis(fleet, *flags, "--cluster-port", free_port(), tls=tls)
    cli: list[object] = ["redis-cli", "-p", node.port]
    if tls:
        cli += ["--tls", "--cacert", fleet.dir / "ca.pem"]
        cli += ["--cert", fleet.dir / "cert.pem", "--key", fleet.dir / "key.pem"]
    output(*cli, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_until("the Cluster", lambda: "cluster_state:ok" in output(*cli, "CLUSTER", "INFO"))
    return node


def etcd(fleet: Fleet, size: int, tls: bool = False) -> list[Server]:
    peers = {f"etcd-{index}": f"http://127.0.0.1:{free_port()}" for index in range(size)}
    members = ",".join(f"{name}={peer}" for name, peer in peers.items())
    servers = []
    for name, peer in peers.items():
        port = free_port()
        url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        flags = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        flags += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        if tls:
            flags += [f"--{file}-file={fleet.dir}/{file}.pem" for file in ("cert", "key")]
            flags += [f"--trusted-ca-file={fleet.dir}/ca.pem", "--client-cert-auth"]
        servers.append(
            fleet.add(port, "etcd", f"--name={name}", f"--initial-cluster={members}", *flags)
        )
    wait_until("etcd", lambda: all("ready to serve client requests" in it.log() for it in servers))
    return servers


def zookeeper(fleet: Fleet, size: int) -> list[Server]:
    """An ensemble with its default, durable settings. Its leader comes first."""
    ids = range(1, size + 1)
    members = [f"server.{id}=127.0.0.1:{free_port()}:{free_port()}" for id in ids if size > 1]
    servers = []
    for id in ids:
        port = free_port()
        settings = ["tickTime=2000", "initLimit=10", "syncLimit=5", f"dataDir={fleet.folder(port)}"]
        settings += ["clientPortAddress=127.0.0.1", f"clientPort={port}"]
        settings += ["admin.enableServer=false", *members]
        (fleet.folder(port) / "myid").write_text(str(id))
        (fleet.folder(port) / "zoo.cfg").write_text("\n".join(settings))
        jars = "/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-simple.jar"
        java = ["java", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", jars]
        main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
        servers.append(fleet.add(port, *java, main, fleet.folder(port) / "zoo.cfg"))

    def follows(server: Server) -> bool:
        def ask() -> str | None:
            with (
                contextlib.suppress(OSError),
                socket.create_connection(("127.0.0.1", server.port), 1) as connection,
                connection.makefile() as answer,
            ):
                connection.sendall(b"srvr")
                return answer.read().partition("Mode: ")[2]
            return None

        return wait_until("ZooKeeper", ask).startswith("follower")

    return sorted(servers, key=follows)
