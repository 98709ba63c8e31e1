"""A cluster that starts from a head without GPUs, under Ray's own autoscaler.

Its nodes are processes with logical GPUs, in network and PID namespaces that end with the test.
"""

import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from running import SCRIPTS, run

pytestmark = pytest.mark.slow

STORE = 80 * 2**20
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "idle_timeout_minutes": 10,
    "provider": {
        # By its module, because Ray's wheel lacks the defaults for the type "fake_multinode".
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 4}, "node_config": {}, "max_workers": 0},
        "gpu": {
            "resources": {"CPU": 1, "GPU": 1, "object_store_memory": STORE},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 2,
        },
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "initialization_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
}


def output_of(*jobs):
    """Start the head, and run these jobs on it in turn."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    script = shlex.quote(str(Path(__file__).with_name("scaling_job.py")))
    with tempfile.TemporaryDirectory(prefix="scale", dir="/var/tmp") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text(json.dumps(CONFIG))
        commands = [
            "ip link set lo up",
            "mount -t tmpfs memory /dev/shm",
            f"ray start --head --node-ip-address=127.0.0.1 --num-cpus=4 --num-gpus=0 "
            f"--object-store-memory={STORE} --temp-dir={folder}/ray "
            f"--autoscaling-config={folder}/ray_bootstrap_config.yaml",
            *(f"ray job submit -- python {script} {job}" for job in jobs),
        ]
        variables = {
            "HOME": folder,
            "PATH": f"{SCRIPTS}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "0" * 64,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        return run(folder, "bash", "-ec", "\n".join(commands), wrapper=apart, env=variables).output


def test_gpu_nodes_are_asked_for_and_the_workers_land_there():
    output = output_of("sum 2", "sum 5")
    assert "2 nodes with 2 GPUs" in output
    assert "error: train.workers is 5, but the cluster can have at most 2 GPUs" in output


@pytest.mark.exhaustive
def test_a_hang_and_workers_that_die_as_they_start_end_the_run():
    output = output_of("hang 2", "die 1")
    assert "error: training hangs: the others have waited 8 s for rank 1 on " in output
    assert "error: training failed 2 times at one place: " in output
