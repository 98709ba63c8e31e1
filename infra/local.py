"""`make cluster`: a team's services on this machine's loopback address, until Ctrl-C."""

import contextlib
import json
import shlex
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from infra import services
from infra.services import BUCKET, DASHBOARD_PORT, LOOPBACK, MLFLOW_PORT

FOLDER = Path(".pcb/cluster")


def main() -> None:
    if missing := [name for name in ("weed", "postgres", "initdb") if not shutil.which(name)]:
        sys.exit(f"error: {', '.join(missing)} not on the PATH; see docs/cluster.md")
    FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = FOLDER.resolve()
    if not (stored := folder / "secrets.json").exists():
        stored.write_text(json.dumps(services.new_secrets()))
    keys = json.loads(stored.read_text())
    variables = services.client_variables(keys, LOOPBACK)
    exported = variables | {"RAY_ADDRESS": f"http://{LOOPBACK}:{DASHBOARD_PORT}"}
    (folder / "env").write_text(
        "".join(f"export {k}={shlex.quote(v)}\n" for k, v in exported.items())
    )

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        # Not in the folder: Ray's socket paths must stay below about 100 bytes.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pcb-ray-", dir="/tmp"))
        parts = [
            services.postgres(folder, keys),
            services.seaweed(folder, keys, LOOPBACK),
            services.mlflow(folder, keys, LOOPBACK),
            services.ray_node(folder, variables, LOOPBACK, LOOPBACK, f"--temp-dir={scratch}"),
        ]
        if taken := [part.address[1] for part in parts if part.listens()]:
            sys.exit(f"error: something already listens on port {taken[0]}")
        for part in parts:
            stack.callback(part.stop)
            part.start()
        for part in parts:
            part.wait()
        services.create_bucket(keys, LOOPBACK)
        print(
            "The cluster runs until Ctrl-C. In another shell, in your workspace:\n"
            f"  source {shlex.quote(str(folder / 'env'))}\n"
            f"  dvc remote add --default team s3://{BUCKET}/dvc\n"
            f"MLflow: http://{LOOPBACK}:{MLFLOW_PORT}, user admin, $MLFLOW_TRACKING_PASSWORD",
            flush=True,
        )
        while not (ended := [p for p in parts if p.process and p.process.poll() is not None]):
            time.sleep(1)
        sys.exit(f"error: {ended[0].log.stem} has ended; see {ended[0].log}")


if __name__ == "__main__":
    main()
