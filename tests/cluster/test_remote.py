"""The options of a DVC remote, and an outage, against a real S3 server."""

import base64
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pcb_models.errors import InputError
from pipelines.services.storage import stores
from pipelines.services.storage.stores import BucketStore, without_secrets
from pipelines.training.sites import RemoteSite

from .lab import until

URL = "s3://pcb/options"


def test_credentials_come_from_the_files_that_the_remote_names(lab, tmp_path, monkeypatch):
    keys = {name: lab.variables[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    lines = "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())
    (tmp_path / "keys").write_text(f"[line]\n{lines}")
    endpoint = lab.variables["AWS_ENDPOINT_URL"]
    (tmp_path / "config").write_text(f"[profile line]\nendpoint_url = {endpoint}\n")
    for name in (*keys, "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    files = {"credentialpath": str(tmp_path / "keys"), "configpath": str(tmp_path / "config")}
    store = BucketStore({"url": URL, "profile": "line"} | files, "files", wait=False)
    store.write("a", b"content")
    assert store.read("a") == b"content"


def test_a_customers_key_encrypts_and_stays_on_its_machines(lab, tmp_path, monkeypatch):
    key = base64.b64encode(os.urandom(32)).decode()
    remote = {"url": URL, "sse_customer_key": key, "ssl_verify": False}
    store = BucketStore(remote, "pcb", wait=False)
    store.write("secret", b"content")
    assert (store.read("secret"), store.size("secret")) == (b"content", 7)
    with pytest.raises(InputError):
        BucketStore({"url": URL}, "pcb", wait=False).read("secret")

    site = RemoteSite(remote=without_secrets(remote), files={})
    assert key not in site.model_dump_json()
    assert site.remote["ssl_verify"] is False
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path))
    with pytest.raises(InputError, match="lacks the sse_customer_key"):
        site.store()
    own = f"['remote \"team\"']\nurl = {URL}\nsse_customer_key = {key}\n"
    (tmp_path / "config").write_text(f"['remote \"other\"']\nregion = far\n{own}")
    assert site.store().read("secret") == b"content"


def test_requests_outlast_more_failures_than_botocores_quota(lab, monkeypatch):
    monkeypatch.setattr(stores, "MAX_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(stores, "OUTAGE_ATTEMPTS", 100_000)
    store, sent = BucketStore({"url": URL}, "outage"), []
    store.client.meta.events.register("before-send.s3", lambda **_: sent.append(1))
    with ThreadPoolExecutor(1) as pool:
        lab.s3.stop(grace=0)
        try:
            writing = pool.submit(store.write, "a", b"content")
            until(lambda: len(sent) > 150 or writing.done(), "the retries")
        finally:
            lab.s3.start()
        writing.result()
    assert store.read("a") == b"content"
