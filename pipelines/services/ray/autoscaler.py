"""How far Ray's autoscaler can grow a cluster. No API gives its limits, so we ask for nodes."""

import bisect
import time
from typing import Any

import ray

# No public API gives the autoscaler's answer. pyproject.toml pins Ray's minor version.
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.sdk import request_resources
from ray.core.generated import autoscaler_pb2

from pcb_models.errors import log

ANSWER_SECONDS = 60  # it looks every five, but may itself be starting


class Autoscaler:
    def __init__(self) -> None:
        self.client = GcsClient(ray.get_runtime_context().gcs_address)
        # Only the nodes that an autoscaler manages have this id.
        nodes = self._status().cluster_resource_state.node_states
        self.exists = any(node.instance_id for node in nodes)

    def most(self, resource: str, known: int, wanted: int) -> int:
        """Return how much of a resource the cluster can have, from `known` up to `wanted`.

        The nodes for that start at once.
        """
        if known >= wanted or not self.exists:
            return known
        others = self._requested()
        try:
            if self._accepts(resource, wanted):
                return wanted
            fewer = range(known + 1, wanted)
            return known + bisect.bisect(fewer, False, key=lambda n: not self._accepts(resource, n))
        finally:
            request_resources(bundles=others)  # there is one request for the whole cluster

    def _accepts(self, resource: str, count: int) -> bool:
        bundles, deadline = [{resource: 1}] * count, time.monotonic() + ANSWER_SECONDS
        asked_at = None
        while self.exists:
            if asked_at is None or self._requested() != bundles:  # another job may replace it
                request_resources(bundles=bundles)
                asked_at = self._status().cluster_resource_state.cluster_resource_state_version
            answer = self._status().autoscaling_state
            if answer.last_seen_cluster_resource_state_version > asked_at:
                return not answer.infeasible_cluster_resource_constraints
            if time.monotonic() > deadline:
                log.warning("Ray's autoscaler, version 2, does not answer; no node is asked for")
                self.exists = False
            time.sleep(0.5)
        return False

    def _requested(self) -> list[dict[str, Any]]:
        return [
            dict(group.request.resources_bundle)
            for constraint in self._status().cluster_resource_state.cluster_resource_constraints
            for group in constraint.resource_requests
            for _ in range(group.count)
        ]

    def _status(self) -> Any:
        reply: Any = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
        return reply.FromString(self.client.get_cluster_status())
