"""The few calls that a pod makes to its own cluster's API server, with its service account."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from pytest_accelsmoke.schedulers.base import SchedulerError
from pytest_accelsmoke.text import one_line

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_NAMES_AND_LABELS_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_CONFLICT = 409


class ConflictError(SchedulerError):
    """Somebody else changed the object first."""


class ApiServer:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._host = variables.get("KUBERNETES_SERVICE_HOST")
        self._port = variables.get("KUBERNETES_SERVICE_PORT", "443")

    def list_nodes(self, selector: str, limit: float, *, whole: bool) -> list[Any]:
        path = f"/api/v1/nodes?{urlencode({'labelSelector': selector})}"
        accept = "application/json" if whole else _NAMES_AND_LABELS_ONLY
        return list(self.call("GET", path, limit, accept=accept)["items"] or [])

    def call(self, method: str, path: str, limit: float, body: object = None, accept: str = "application/json") -> Any:
        # Imported here, so that Slurm's hooks do not pay for them.
        import http.client
        import ssl

        if not self._host:
            raise SchedulerError("KUBERNETES_SERVICE_HOST is not set, so this is not a pod")
        content = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        try:
            token = (ACCOUNT / "token").read_text().strip()
            headers = {"Authorization": f"Bearer {token}", "Accept": accept, "Content-Type": content}
            context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
            connection = http.client.HTTPSConnection(self._host, int(self._port), timeout=limit, context=context)
            try:
                connection.request(method, path, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                reply = json.loads(response.read())
            finally:
                connection.close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SchedulerError(f"cannot ask the API server: {error}") from None
        if response.status >= 300:
            refusal = ConflictError if response.status == _CONFLICT else SchedulerError
            raise refusal(f"the API server refused {method} {path}: {one_line(reply.get('message', ''), 300)}")
        return reply
