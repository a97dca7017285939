"""A Ray cluster whose nodes are namespaces of this machine, joined only to each other."""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.launch import Server, wait_for

HEAD = "10.0.0.1:6379"
_FAULTS = str(Path(__file__).with_name("faults"))
_TOKEN = secrets.token_hex(32)
_OWN_SPACES = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_RAY_COMMAND = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda _=None: {host!r}
main()
"""
"""`ray`, told its address. It alone cannot run under RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0."""


def _require_namespaces():
    assert shutil.which("ip"), "these tests need iproute2"
    probe = ["unshare", *_OWN_SPACES, "ip", "link", "add", "type", "veth"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system does not allow namespaces")


class Node:
    """Its namespaces have no names. They end, with all that runs there, with this process."""

    def __init__(self, number, folder):
        self.host, self.folder = f"10.0.0.{number}", Path(folder, str(number))
        self.folder.mkdir()
        self.temporary = self.folder / ("long" * 30)  # No socket's address could hold it.
        self.temporary.mkdir()
        first = [*_OWN_SPACES, "sh", "-c", "echo; read _"]  # A shell reaps orphans, as init must.
        self._holder = subprocess.Popen(
            ["unshare", *first], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holder.stdout.readline()
        [self.init] = psutil.Process(self._holder.pid).children()
        self.prefix = ["nsenter", f"--target={self.init.pid}", "-n", "-m", "-u", "-p"]
        # Without this file, Ray's head asks the clouds' metadata addresses where it is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("proxy")}
        self.environment |= {
            "HOME": str(self.folder),
            "TMPDIR": str(self.temporary),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray then does not look for its own address on the route to a public name server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": ":".join(filter(None, [_FAULTS, os.environ.get("PYTHONPATH")])),
            "RAY_enable_worker_prestart": "0",
        }
        hosts = "".join(f"10.0.0.{n} node{n}\n::ffff:10.0.0.{n} mapped{n}\n" for n in range(1, 9))
        for name, text in {"hosts": f"127.0.0.1 localhost\n{hosts}", "resolv.conf": ""}.items():
            (self.folder / name).write_text(text)
            self.run("mount", "--bind", self.folder / name, f"/etc/{name}")
        self.run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")  # Other tests watch the real one.
        self.run("hostname", f"node{number}")
        self.ip("link set lo up")

    def run(self, *command):
        words = [*self.prefix, *map(str, command)]
        done = subprocess.run(words, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ip(self, arguments):
        return self.run("ip", *arguments.split())

    def start_ray(self, cpus, *flags):
        common = f"--node-ip-address={self.host} --num-cpus={cpus} --num-gpus=0"
        common += (
            " --disable-usage-stats --object-store-memory=80000000 --include-log-monitor=false"
        )
        program = [sys.executable, "-c", _RAY_COMMAND.format(host=self.host)]
        self.run("env", f"RAY_TMPDIR={self.folder}", *program, "start", *common.split(), *flags)

    def processes(self, title):
        """Those of this node whose command line starts so."""
        space = Path(f"/proc/{self.init.pid}/ns/pid").readlink()
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):  # It has just ended.
                is_here = Path(f"/proc/{process.pid}/ns/pid").readlink() == space
                if is_here and " ".join(process.cmdline()).startswith(title):
                    found.append(process)
        return found

    def forget_servers(self):
        """Waits until earlier servers' processes have ended, and removes the keys that they had."""
        wait_for(lambda: not self.processes("onward-"))
        for keys in self.folder.glob("keys-*"):
            keys.unlink()

    @contextmanager
    def entered(self):
        """Sockets that this thread makes meanwhile are on the node's network."""
        libc = ctypes.CDLL(None)
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path(f"/proc/{self.init.pid}/ns/net").open() as away,
        ):
            assert libc.setns(away.fileno(), 0) == 0
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), 0) == 0

    @contextmanager
    def serve(self, model, *flags):
        options = {"prefix": self.prefix, "env": self.environment}
        with self.entered(), Server(model, "--ray-address", HEAD, *flags, **options) as server:
            [server.own] = psutil.Process(server.process.pid).children()  # Under nsenter.
            try:
                yield server
            finally:
                with suppress(psutil.NoSuchProcess):
                    server.own.kill()

    def close(self):
        with self._holder:
            pass
        wait_for(lambda: not self.init.is_running())


class Cluster(ExitStack):
    """The head has a bridge, and each other node a cable to it. No node has a route out."""

    def __init__(self, size):
        super().__init__()
        self._size, self.nodes = size, []

    def __enter__(self):
        _require_namespaces()
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="n"))
        try:
            for _ in range(self._size):
                self._add(cpus=2)
        except BaseException:
            self.close()
            raise
        return self

    def _add(self, cpus):
        node = Node(len(self.nodes) + 1, self._folder)
        self.callback(node.close)
        self.nodes.append(node)
        head, cable = self.nodes[0], f"to{len(self.nodes)}"
        if node is head:
            node.ip("link add lan address 02:00:00:00:00:01 type bridge")  # Or it takes a cable's.
        else:
            # Only from outside the head's pid namespace can the other node be named.
            add = f"ip link add {cable} type veth peer lan netns {node.init.pid}"
            subprocess.run(["nsenter", f"--target={head.init.pid}", "-n", *add.split()], check=True)
            head.ip(f"link set {cable} master lan up")
        node.ip(f"address add {node.host}/24 dev lan")
        node.ip("link set lan up")
        assert "default" not in node.ip("route")
        if node is head:
            node.start_ray(cpus, "--head", "--include-dashboard=false", "--no-monitor")
        else:
            node.start_ray(cpus, f"--address={HEAD}")

    def partition(self, node):
        """Its link stays up, and its packets vanish."""
        self.nodes[0].ip(f"link set to{self.nodes.index(node) + 1} nomaster")
