"""Two Ray hosts, each with its own network, disk and processes, and the services they share.

The tests themselves run in a third network, as the laptop. It has no route to anywhere else.
"""

import contextlib
import ctypes
import os
import subprocess
import time

import psutil

from infra import services

SERVER, HEAD, SECOND = (f"10.77.0.{n}" for n in (1, 2, 3))
CLONE_NEWNET = 0x40000000


def until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)
    return result


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def own_network():
    """Moves this thread, and all that it starts, into a new network with a bridge."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        if libc.unshare(CLONE_NEWNET):
            raise PermissionError(os.strerror(ctypes.get_errno()))
        try:
            ip("link set lo up")
            ip("link add name lab up type bridge")
            ip(f"address add {SERVER}/24 dev lab")
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


class Host:
    """An empty disk hides the lab's folder from it, and with that the laptop and the services."""

    def __init__(self, folder, variables, address):
        self.address, self.link = address, f"to{address[-1]}"
        options = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={80 * 2**20}"]
        options += [f"--temp-dir={folder}/ray"] if address == HEAD else []
        variables = variables | {"TMPDIR": str(folder), "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1"}
        self.ray = services.ray_node(folder, variables, address, HEAD, *options)
        boot = f"""set -e; hostname host{address[-1]}
            mount -t tmpfs disk {folder}; mount -t tmpfs memory /dev/shm; cd {folder}
            echo {{}} > ray_bootstrap_config.yaml
            until ip address add {address}/24 dev eth0 2>/dev/null; do sleep 0.1; done
            ip link set eth0 up; ip link set lo up
            ip route add 8.8.8.8 dev eth0  # leads nowhere; Ray learns its own address from it
            "$@" & wait"""
        apart = "unshare --net --mount --uts --pid --mount-proc --kill-child"
        self.ray.command = [*apart.split(), "bash", "-c", boot, "boot", *self.ray.command]

    def start(self):
        self.ray.start()
        until(self.processes, "the namespaces")
        ip(f"link add {self.link} type veth peer name eth0 netns {self.ray.process.pid}")
        ip(f"link set {self.link} master lab up")

    def lose(self):
        """As a spot instance goes: the line falls silent, and the disk is gone."""
        if self.ray.process and self.ray.process.poll() is None:
            ip(f"link delete {self.link}")
            self.ray.stop(grace=0)

    def processes(self, text=""):
        found = []
        for process in psutil.Process(self.ray.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if text in " ".join(process.cmdline()) else []
        return found

    def disk(self):
        """Its copy of the lab's folder."""
        return f"/proc/{self.processes()[0].pid}/root{self.ray.log.parent}"


class Lab:
    def __init__(self, folder):
        self.folder, self.keys = folder, services.new_secrets()
        on_nodes = services.client_variables(self.keys, SERVER)
        self.variables = on_nodes | {"RAY_ADDRESS": f"http://{HEAD}:{services.DASHBOARD_PORT}"}
        self.postgres = services.postgres(folder, self.keys)
        self.s3 = services.seaweed(folder, self.keys, SERVER)
        # Its sockets in /tmp are named by port alone, and would clash with `make cluster`'s.
        alone = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs own /tmp && exec "$@"', "sh"]
        self.s3.command = alone + self.s3.command
        self.mlflow = services.mlflow(folder, self.keys, SERVER)
        self.head, self.second = (Host(folder, on_nodes, address) for address in (HEAD, SECOND))

    def start(self):
        for part in (self.postgres, self.s3, self.head, self.mlflow):
            part.start()
        self.head.ray.wait()
        self.second.start()
        for service in (self.s3, self.mlflow):
            service.wait()
        services.create_bucket(self.keys, SERVER)

    @contextlib.contextmanager
    def frozen(self, service):
        process = psutil.Process(service.process.pid)
        process.suspend()
        try:
            yield
        finally:
            process.resume()

    def stop(self):
        for host in (self.second, self.head):
            host.lose()
        self.mlflow.stop(grace=0)
        self.s3.stop(grace=0)
        self.postgres.stop()
