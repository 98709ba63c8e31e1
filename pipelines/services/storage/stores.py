"""Key-value stores in a folder or an S3 bucket. A value appears whole or not at all."""

import contextlib
import io
import os
import random
import uuid
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import boto3
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as UnreachableError

from pcb_models.errors import InputError

Remote = dict[str, Any]  # a DVC remote's options

UPLOAD_OPTIONS = {
    "sse": "ServerSideEncryption",
    "sse_kms_key_id": "SSEKMSKeyId",
    "acl": "ACL",
    "grant_read": "GrantRead",
    "grant_read_acp": "GrantReadACP",
    "grant_write_acp": "GrantWriteACP",
    "grant_full_control": "GrantFullControl",
}
FILE_OPTIONS = {"credentialpath": "credentials_file", "configpath": "config_file"}
TIMEOUTS = {"connect_timeout": 10, "read_timeout": 60}  # seconds, unless the remote has its own
# Any other option may be a secret or a path, and stays on its machine.
PUBLIC_OPTIONS = ("url", "endpointurl", "region", "use_ssl", *UPLOAD_OPTIONS, *TIMEOUTS)
OUTAGE_ATTEMPTS, MAX_PAUSE_SECONDS = 100, 20  # about a quarter of an hour
PASSING_STATUSES = 429, 500, 502, 503, 504
# A killed upload in one piece leaves no parts behind, which the bucket would charge for.
TRANSFER = TransferConfig(multipart_threshold=2**29, multipart_chunksize=2**26)


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, key: str, content: bytes) -> None:
        file = self.root / key
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_name(f".{uuid.uuid4()}").open("wb") as partial:
            partial.write(content)
            partial.flush()
            os.fsync(partial.fileno())
        os.replace(partial.name, file)

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def keys(self, folder: str) -> list[str]:
        return sorted(f"{folder}/{file.name}" for file in (self.root / folder).glob("[!.]*"))

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not empty yet
            (self.root / key).parent.rmdir()


class BucketStore:
    """A folder of a DVC remote on S3. With `wait`, requests are retried through an outage."""

    def __init__(self, remote: Remote, folder: str, wait: bool = True) -> None:
        self.url = f"{remote['url'].rstrip('/')}/{folder}"
        self.name, _, self.prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        self.encryption = self._customer_key(remote)
        self.extras = {name: remote[key] for key, name in UPLOAD_OPTIONS.items() if key in remote}
        with self._plain_errors():
            self.client = _client(remote)
        if wait:  # botocore's own retries have a quota, which a long outage uses up for good
            self.client.meta.events.register_last("needs-retry.s3", _pause_in_outage)

    def _customer_key(self, remote: Remote) -> dict[str, Any]:
        """Return the arguments for SSE-C, which reading needs too."""
        algorithm = remote.get("sse_customer_algorithm")
        if key := remote.get("sse_customer_key"):
            return {"SSECustomerKey": b64decode(key), "SSECustomerAlgorithm": algorithm or "AES256"}
        if algorithm:
            advice = "give it to a remote with this URL, by 'dvc remote modify --global'"
            raise InputError(f"{remote['url']}: this machine lacks the sse_customer_key; {advice}")
        return {}

    def write(self, key: str, content: bytes) -> None:
        self.put(key, io.BytesIO(content))

    def read(self, key: str) -> bytes | None:
        content = io.BytesIO()
        with contextlib.suppress(FileNotFoundError):
            self.get(key, content)
            return content.getvalue()
        return None

    def put(self, key: str, content: BinaryIO) -> None:
        with self._plain_errors():
            location = self.name, self.prefix + key
            extras = self.extras | self.encryption
            self.client.upload_fileobj(content, *location, extras, Config=TRANSFER)

    def get(self, key: str, into: BinaryIO) -> None:
        with self._plain_errors():
            location = self.name, self.prefix + key
            self.client.download_fileobj(*location, into, dict(self.encryption), Config=TRANSFER)

    def size(self, key: str) -> int | None:
        with contextlib.suppress(FileNotFoundError), self._plain_errors():
            location = {"Bucket": self.name, "Key": self.prefix + key}
            return self.client.head_object(**location, **self.encryption)["ContentLength"]
        return None

    def keys(self, folder: str) -> list[str]:
        with self._plain_errors():
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=f"{self.prefix}{folder}/"
            )
            keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return sorted(key.removeprefix(self.prefix) for key in keys)

    def delete(self, key: str) -> None:
        with self._plain_errors():
            self.client.delete_object(Bucket=self.name, Key=self.prefix + key)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            kind = FileNotFoundError if code in ("404", "NoSuchKey") else InputError
            raise kind(f"{self.url}: {error}") from error


def without_secrets(remote: Remote) -> Remote:
    """Return the options that may travel to a cluster's nodes."""
    public = {key: remote[key] for key in PUBLIC_OPTIONS if key in remote}
    if remote.get("ssl_verify") is False:
        public["ssl_verify"] = False
    if "sse_customer_key" in remote:  # so that a node without the key writes nothing in the clear
        public["sse_customer_algorithm"] = remote.get("sse_customer_algorithm", "AES256")
    return public


def _client(remote: Remote) -> Any:
    """Connect as `dvc push` does."""
    core = botocore.session.Session()
    for option, variable in FILE_OPTIONS.items():
        if option in remote and core.session_var_map[variable][1] not in os.environ:
            core.set_config_variable(variable, remote[option])
    keys = map(remote.get, ("access_key_id", "secret_access_key", "session_token", "region"))
    session = boto3.Session(*keys, botocore_session=core, profile_name=remote.get("profile"))
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 2},
        signature_version=botocore.UNSIGNED if remote.get("allow_anonymous_login") else None,
        **{option: remote.get(option, seconds) for option, seconds in TIMEOUTS.items()},
    )
    return session.client(
        "s3",
        endpoint_url=remote.get("endpointurl"),
        use_ssl=remote.get("use_ssl", True),
        verify=remote.get("ssl_verify"),
        config=config,
    )


def _pause_in_outage(
    attempts: int, response: Any, caught_exception: Exception | None, **_: Any
) -> float | None:
    """Return the seconds to wait before a request is sent again, or None to give up."""
    if response:
        may_pass = response[0].status_code in PASSING_STATUSES
    else:  # a certificate that is refused stays so
        is_lost = isinstance(caught_exception, UnreachableError | HTTPClientError)
        may_pass = is_lost and "CERTIFICATE_VERIFY_FAILED" not in str(caught_exception)
    if not may_pass or attempts >= OUTAGE_ATTEMPTS:
        return None
    return random.uniform(0, min(MAX_PAUSE_SECONDS, 2**attempts))


Store = FolderStore | BucketStore
