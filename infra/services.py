"""PostgreSQL, SeaweedFS, MLflow and Ray as child processes, each with authentication on."""

import contextlib
import os
import secrets
import socket
import subprocess
import sysconfig
import time
from dataclasses import dataclass, field
from pathlib import Path

import boto3
import psutil

BUCKET = "pcb"
S3_PORT, MLFLOW_PORT, POSTGRES_PORT, RAY_PORT, DASHBOARD_PORT = 8333, 5000, 5433, 6379, 8265
LOOPBACK = "127.0.0.1"
SECRETS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "MLFLOW_TRACKING_PASSWORD",
    "RAY_AUTH_TOKEN",
    "PGPASSWORD",
    "SIGNING_KEY",
)

Variables = dict[str, str]


@dataclass
class Service:
    command: list[str]
    variables: Variables
    log: Path
    address: tuple[str, int]
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)

    def start(self) -> None:
        path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
        plain = {"PATH": path, "HOME": str(self.log.parent), "LANG": "C.UTF-8"}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.log.parent,
                env=plain | self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def listens(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection(self.address, timeout=1):
            return True
        return False

    def wait(self, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not self.listens():
            if not self.process or self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"{self.log.stem} did not start:\n{self.log.read_text()[-2000:]}"
                )
            time.sleep(0.3)

    def stop(self, grace: float = 15) -> None:
        """Ends the process and all that it started."""
        if self.process and self.process.poll() is None:
            main = psutil.Process(self.process.pid)
            family = [main, *main.children(recursive=True)]
            if grace:
                main.terminate()
                psutil.wait_procs([main], grace)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


def new_secrets() -> Variables:
    return {name: secrets.token_hex(20) for name in SECRETS}


def client_variables(keys: Variables, host: str) -> Variables:
    """What a laptop or a Ray node needs to reach the services on `host`."""
    return {name: keys[name] for name in SECRETS[:4]} | {
        "AWS_ENDPOINT_URL": f"http://{host}:{S3_PORT}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "MLFLOW_TRACKING_URI": f"http://{host}:{MLFLOW_PORT}",
        "MLFLOW_TRACKING_USERNAME": "admin",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "RAY_AUTH_MODE": "token",
    }


def postgres(folder: Path, keys: Variables) -> Service:
    # PostgreSQL refuses to run as root; in a user namespace, root can go by another number.
    user = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    data = folder / "postgres"
    if not data.exists():
        options = ["--username=mlflow", "--auth=scram-sha-256", f"--pwfile={folder}/password"]
        (folder / "password").write_text(keys["PGPASSWORD"])
        subprocess.run([*user, "initdb", *options, data], check=True, stdout=subprocess.DEVNULL)
        (folder / "password").unlink()
        create = [*user, "postgres", "--single", "-D", str(data), "postgres"]
        subprocess.run(create, input=b"CREATE DATABASE mlflow", check=True, capture_output=True)
    command = [
        *user,
        "postgres",
        "-D",
        str(data),
        "-h",
        LOOPBACK,
        "-p",
        str(POSTGRES_PORT),
        "-k",
        "",
    ]
    return Service(command, {}, folder / "postgres.log", (LOOPBACK, POSTGRES_PORT))


def seaweed(folder: Path, keys: Variables, host: str) -> Service:
    (data := folder / "s3").mkdir(exist_ok=True)
    options = (
        f"-ip={LOOPBACK} -ip.bind={LOOPBACK} -s3 -s3.ip.bind={host} -s3.port={S3_PORT} "
        "-s3.port.iceberg=0 -volume.port=8334 -filer.port=8335 -master.telemetry=false "
        "-master.raftHashicorp -master.volumeSizeLimitMB=1024 -volume.max=0 "
        "-volume.preStopSeconds=0"
    )
    # Without these keys, its other ports serve every object to anyone.
    signed = ("SIGNING", "SIGNING_READ", "FILER_SIGNING", "FILER_SIGNING_READ")
    variables = {f"WEED_JWT_{name}_KEY": keys["SIGNING_KEY"] for name in signed}
    variables |= {name: keys[name] for name in SECRETS[:2]}
    command = ["weed", "-logtostderr", "server", f"-dir={data}", *options.split()]
    return Service(command, variables, folder / "s3.log", (host, S3_PORT))


def create_bucket(keys: Variables, host: str) -> None:
    session = boto3.Session(keys["AWS_ACCESS_KEY_ID"], keys["AWS_SECRET_ACCESS_KEY"])
    client = session.client("s3", "us-east-1", endpoint_url=f"http://{host}:{S3_PORT}")
    if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=BUCKET)


def mlflow(folder: Path, keys: Variables, host: str) -> Service:
    options = (
        f"--host {host} --port {MLFLOW_PORT} --workers 1 --app-name basic-auth "
        f"--allowed-hosts {host}:{MLFLOW_PORT},localhost:{MLFLOW_PORT} "
        f"--backend-store-uri postgresql:///mlflow --artifacts-destination s3://{BUCKET}/mlflow"
    )
    variables = client_variables(keys, host) | {
        "PGHOST": LOOPBACK,
        "PGPORT": str(POSTGRES_PORT),
        "PGUSER": "mlflow",
        "PGPASSWORD": keys["PGPASSWORD"],
        "MLFLOW_AUTH_CONFIG_PATH": str(Path(__file__).with_name("mlflow-auth.ini")),
        "MLFLOW_AUTH_ADMIN_PASSWORD": keys["MLFLOW_TRACKING_PASSWORD"],
        "MLFLOW_FLASK_SERVER_SECRET_KEY": keys["SIGNING_KEY"],
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    del variables["MLFLOW_TRACKING_URI"]
    command = ["mlflow", "server", *options.split()]
    return Service(command, variables, folder / "mlflow.log", (host, MLFLOW_PORT))


def ray_node(folder: Path, variables: Variables, host: str, head: str, *options: str) -> Service:
    """The head itself if `host` is `head`."""
    # A head asks the clouds' metadata addresses where it runs, unless this is in its home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    role = f"--head --port={RAY_PORT} --dashboard-host={host} --dashboard-port={DASHBOARD_PORT}"
    role = role if host == head else f"--address={head}:{RAY_PORT}"
    command = ["ray", "start", "--block", f"--node-ip-address={host}", *role.split(), *options]
    variables = variables | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    if host == LOOPBACK:  # else Ray swaps it for the machine's public address
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return Service(command, variables, folder / f"ray-{host}.log", (head, DASHBOARD_PORT))
