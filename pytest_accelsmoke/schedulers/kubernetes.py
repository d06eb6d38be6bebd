"""Keeps a Kubernetes node's condition and, if the site asks, its taint.

A label marks the node as drained, and an annotation holds the reason. The condition and the taint follow the label,
so a person returns a node to service by removing it.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from pytest_accelsmoke.record_file import timestamp_now
from pytest_accelsmoke.schedulers.base import Pool, Scheduler, State
from pytest_accelsmoke.schedulers.kubernetes_api import ApiServer, ConflictError
from pytest_accelsmoke.schedulers.policy import read_switch

CONDITION = "AcceleratorProblem"
LABEL, ANNOTATION = "accelsmoke/drained", "accelsmoke/reason"
TAINT = {"key": LABEL, "effect": "NoSchedule"}

_ATTEMPTS = 3


class Kubernetes(Scheduler):
    def __init__(self, node: str, deadline: float, variables: Mapping[str, str]) -> None:
        super().__init__(node, deadline)
        self._server = ApiServer(variables)
        self._path = f"/api/v1/nodes/{quote(node, safe='')}"
        self._selector = variables.get("ACCELSMOKE_NODE_SELECTOR", "")
        self._taints = read_switch(variables, "ACCELSMOKE_TAINT")

    def reason(self) -> str | None:
        return _reason(self._read())

    def pools(self) -> list[Pool]:
        nodes = [node["metadata"] for node in self._server.list_nodes(self._selector, self.call_limit, whole=False)]
        return [Pool("the cluster", len(nodes), {node["name"] for node in nodes if LABEL in node.get("labels", {})})]

    def drain(self, reason: str) -> None:
        self._patch_status({"metadata": {"labels": {LABEL: "true"}, "annotations": {ANNOTATION: reason}}})

    def resume(self) -> None:
        self._patch_status({"metadata": {"labels": {LABEL: None}, "annotations": {ANNOTATION: None}}})

    def publish(self, state: State, line: str) -> None:
        node = self._read()
        reason = _reason(node)
        status = "True" if reason else "False" if state is State.PASSED else "Unknown"
        condition = {
            "type": CONDITION,
            "status": status,
            "reason": (State.FAULT if reason else state).value,
            "message": reason or line,
            "lastHeartbeatTime": timestamp_now(),
        }
        known = node.get("status", {}).get("conditions", [])
        if not any((old["type"], old["status"]) == (CONDITION, status) for old in known):
            condition["lastTransitionTime"] = condition["lastHeartbeatTime"]
        node = self._patch_status({"status": {"conditions": [condition]}})
        if self._taints:
            self._follow_with_taint(node)

    def _follow_with_taint(self, node: Any) -> None:
        """A patch replaces the whole list of taints, so it names the version that it was made from."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            taints = node.get("spec", {}).get("taints", [])
            others = [taint for taint in taints if taint["key"] != TAINT["key"]]
            wanted = [*others, TAINT] if _reason(node) else others
            if len(wanted) == len(taints):
                return
            version = {"resourceVersion": node["metadata"]["resourceVersion"]}
            try:
                self._server.call(
                    "PATCH", self._path, self.call_limit, {"metadata": version, "spec": {"taints": wanted}}
                )
                return
            except ConflictError:
                if not attempts_left:
                    raise
                node = self._read()

    def _read(self) -> Any:
        return self._server.call("GET", self._path, self.call_limit)

    def _patch_status(self, patch: object) -> Any:
        """A node's status takes labels and annotations too, so these need no right to change the node's spec."""
        return self._server.call("PATCH", f"{self._path}/status", self.call_limit, patch)


def _reason(node: Any) -> str | None:
    metadata = node["metadata"]
    if LABEL not in metadata.get("labels", {}):
        return None
    return metadata.get("annotations", {}).get(ANNOTATION) or f"somebody set the label {LABEL}"
