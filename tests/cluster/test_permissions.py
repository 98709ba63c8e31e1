"""Two ordinary users on an MLflow server that gives no right by default."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient
from mlflow.server.auth.client import AuthServiceClient
from running import Running, free_ports

from pcb_models.inspection.bundle import registered_as
from pipelines.promotion.champion import Champion
from pipelines.services.mlflow import registry as registry_module
from pipelines.services.mlflow.registry import Registry
from pipelines.services.mlflow.tracking import TrackedRun
from pipelines.workspace import Workspace

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("permissions")]

PASSWORD = "a-password-for-tests"
SETTINGS = """[mlflow]
database_uri = sqlite:///users.db
default_permission = NO_PERMISSIONS
admin_username = admin
auth_cache_ttl_seconds = 60
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, [port] = tmp_path_factory.mktemp("mlflow"), free_ports(1)
    (folder / "auth.ini").write_text(SETTINGS)
    command = f"mlflow server --port {port} --workers 1 --app-name basic-auth"
    variables = {
        "MLFLOW_AUTH_CONFIG_PATH": "auth.ini",
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    with Running(folder, *command.split(), env=variables) as running:
        running.wait_for("running on")
        running.wait_for("startup complete")
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def log_in(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    return lambda user: monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)


@pytest.mark.parametrize("rights", ["role", "user"])
def test_two_users_register_promote_and_recover_from_a_crash(
    server, log_in, tiny_bundle, tmp_path, monkeypatch, rights
):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", rights)
    monkeypatch.setattr(registry_module, "LEASE_SECONDS", 0.5)
    first, second = f"first-{rights}", f"second-{rights}"
    workspace = Workspace.at(tmp_path)
    registry = Registry(workspace, rights)
    champion, admin = Champion(registry), AuthServiceClient(server)
    log_in("admin")
    for user in (first, second):
        admin.create_user(user, PASSWORD)

    log_in(first)
    assert champion.history() == []
    version = registry.add(tiny_bundle, None, TrackedRun(workspace, "a1", "run"), {}, "")
    registry.sign(version)
    registry.lock().__enter__()  # and it crashes

    log_in("admin")
    experiment = MlflowClient().get_experiment_by_name(rights).experiment_id
    grants = [("experiment", experiment), ("registered_model", rights)]
    if rights == "role":
        role = admin.create_role("default", "engineers").id
        admin.assign_role(second, role)
    for kind, name in grants:
        if rights == "role":
            admin.add_role_permission(role, kind, name, "EDIT")
        else:
            admin.grant_user_permission(second, kind, name, "EDIT")

    log_in(second)
    again = registry.add(tiny_bundle, None, TrackedRun(workspace, "b2", "run"), {}, "")
    assert again.number == version.number
    assert champion.move([], "promoted", version.number, "why")
    registry.lock().__enter__()

    log_in(first)
    with registry.lock() as lock:
        lock.verify()
    assert champion.release() == version.number


def test_the_lock_has_one_holder_at_a_time(log_in, tmp_path):
    log_in("admin")
    registry, holders, most = Registry(Workspace.at(tmp_path), "contended"), [], []
    registry.client.create_registered_model(registry.name)

    def hold(_):
        with registry.lock():
            holders.append(1)
            time.sleep(0.05)
            most.append(len(holders))
            holders.pop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(hold, range(12)))
    assert most == [1] * 12
    assert registry.state() == ({}, {})


def test_a_copy_in_another_model_has_its_own_name(log_in, tiny_bundle, tmp_path):
    log_in("admin")
    workspace = Workspace.at(tmp_path)
    registry = Registry(workspace, "staging")
    registry.sign(registry.add(tiny_bundle, None, TrackedRun(workspace, "c3", "run"), {}, ""))
    registry.client.copy_model_version("models:/staging/1", "production")
    registry.client.delete_model_version("staging", "1")
    folder = registry_module.download_model(workspace, "models:/production/1", tmp_path)
    assert registered_as(folder) == "production/1"
