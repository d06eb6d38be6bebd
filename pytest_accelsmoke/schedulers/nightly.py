"""What the Helm chart's CronJob runs: it makes one Job for each accelerator node.

    python -m pytest_accelsmoke.schedulers.nightly SELECTOR RESOURCE JOB

JOB is the Job as JSON. In it, @NODE@ becomes the node's name, @COUNT@ the number of its devices that pods may have,
@LABEL KEY@ the value of one of its labels, and @DATE@ today's date.
"""

import json
import os
import sys

from pytest_accelsmoke.record_file import timestamp_now
from pytest_accelsmoke.schedulers.base import SchedulerError
from pytest_accelsmoke.schedulers.kubernetes_api import ApiServer

_CALL_SECONDS = 60


def launch(selector: str, resource: str, template: str) -> int:
    """Return 0 if every node has its Job. One node's trouble does not keep the others from theirs."""
    server = ApiServer(os.environ)
    nodes = server.list_nodes(selector, _CALL_SECONDS, whole=True)
    problems = [] if nodes else [f"no node matches {selector}"]
    template = template.replace("@DATE@", timestamp_now().partition("T")[0])
    for node in nodes:
        name, count = node["metadata"]["name"], node.get("status", {}).get("allocatable", {}).get(resource, "0")
        if count == "0":
            problems.append(f"{name} offers no {resource}, so it is not checked")
            continue
        text = template.replace("@NODE@", name).replace("@COUNT@", count)
        for key, value in node["metadata"].get("labels", {}).items():
            text = text.replace(f"@LABEL {key}@", value)
        job = json.loads(text)
        try:
            server.call("POST", f"/apis/batch/v1/namespaces/{job['metadata']['namespace']}/jobs", _CALL_SECONDS, job)
        except SchedulerError as error:
            problems.append(f"{name}: {error}")
    for problem in problems:
        print(f"accelsmoke: {problem}", file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    try:
        sys.exit(launch(*sys.argv[1:]))
    except SchedulerError as error:
        sys.exit(f"accelsmoke: {error}")
