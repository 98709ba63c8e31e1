"""The deployment files, each before its tool's own checker. Nothing is started or contacted."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from infra.services import SECRETS, client_variables

ROOT = Path(__file__).parents[2]
KEYS = {name: f"secret-{number}" for number, name in enumerate(SECRETS)}
KUBERNETES = "1.33"


def run(tool, *arguments, variables=None):
    if not (program := shutil.which(tool)):
        pytest.skip(f"{tool} is not installed")
    return subprocess.run(
        [program, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=60
    )


def documents(name):
    return list(yaml.safe_load_all((ROOT / "infra" / name).read_text()))


def compose(keys, *overrides):
    files = [f"--file=infra/{name}" for name in ("compose.yaml", *overrides)]
    options = ["--env-file=/dev/null", "config", "--format=json"]
    return run("docker-compose", *files, *options, variables=keys)


def services(*overrides):
    result = compose(KEYS, *overrides)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def test_the_image_gets_what_the_wheel_needs_and_no_more():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {*wheel["packages"], *wheel["force-include"], settings["project"]["readme"]}
    needed |= {"pyproject.toml", "LICENSE"}
    needed |= set(re.findall(r"/opt/pcb/(\S+)", (ROOT / "infra/Dockerfile").read_text()))
    rules = re.findall(r"^[^#\s].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == needed
    assert [name for name in needed if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_built_in_secret(secret):
    result = compose({name: value for name, value in KEYS.items() if name != secret})
    assert result.returncode != 0
    assert f"required variable {secret}" in result.stderr


def test_compose_publishes_only_on_loopback():
    ports = [port for service in services().values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_compose_gives_each_node_its_credentials():
    found = services()
    expected = client_variables(KEYS, "")
    del expected["MLFLOW_DISABLE_TELEMETRY"]  # the image sets it
    expected |= {"AWS_ENDPOINT_URL": "http://s3:8333", "MLFLOW_TRACKING_URI": "http://mlflow:5000"}
    assert found["head"]["environment"] == found["worker"]["environment"] == expected


def test_compose_gives_the_worker_gpus_on_request():
    assert "nvidia" not in json.dumps(services())
    worker = services("compose.gpu.yaml")["worker"]
    (device,) = worker["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]


def test_the_workflow_passes_actionlint():
    result = run("actionlint", ".github/workflows/test.yml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_aws_cluster_fits_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(documents("aws.yaml")[0])
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


def test_the_aws_nodes_fit_ec2s_schema():
    from botocore.session import Session
    from botocore.validate import validate_parameters

    request = Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in documents("aws.yaml")[0]["available_node_types"].values():
        parameters = node["node_config"] | {"MinCount": 1, "MaxCount": 1}
        parameters["SubnetId"] = parameters.pop("SubnetIds")[0]  # as Ray does
        validate_parameters(parameters, request)


def test_the_aws_cluster_is_private_and_only_its_workers_are_spot():
    (config,) = documents("aws.yaml")
    assert config["auth_mode"] == "token"
    assert config["provider"]["use_internal_ips"]
    for name, node in config["available_node_types"].items():
        assert node["node_config"]["SecurityGroupIds"]
        spot = "InstanceMarketOptions" in node["node_config"]
        assert spot == (name != config["head_node_type"])


def test_rays_autoscaler_understands_the_raycluster():
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    cluster, _ = documents("kuberay.yaml")
    workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["gpu"]
    assert workers["resources"]["GPU"] == 1
    assert workers["min_workers"] < workers["max_workers"]
    assert cluster["spec"]["enableInTreeAutoscaling"]
    assert cluster["spec"]["rayVersion"] == importlib.metadata.version("ray")


def test_the_raycluster_is_private():
    cluster, policy = documents("kuberay.yaml")
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    assert cluster["spec"]["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert policy["metadata"]["namespace"] == cluster["metadata"]["namespace"]
    own = {"matchLabels": {"ray.io/cluster": cluster["metadata"]["name"]}}
    assert policy["spec"]["podSelector"] == own
    inside, outside = policy["spec"]["ingress"]
    assert inside == {"from": [{"podSelector": own}]}
    (operator,) = outside["from"]  # as two entries, either selector would be enough
    assert set(operator) == {"namespaceSelector", "podSelector"}


def test_the_pods_and_the_policy_fit_kubernetes_schemas():
    checker = pytest.importorskip("kubernetes_validate")
    cluster, policy = documents("kuberay.yaml")
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod"} | group["template"] for group in groups]
    for resource in (*pods, policy):
        checker.validate(resource, KUBERNETES, strict=True)


def test_the_benchmark_of_blocks_runs():
    checkout = Path(__file__).parents[2]
    quick = "import blocks; blocks.SIDE = 8; blocks.main()"
    table = subprocess.check_output([sys.executable, "-c", quick], cwd=checkout / "benchmarks")
    assert b"| RG-ELAN | 52,544 |" in table
