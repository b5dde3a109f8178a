"""A worker for the job type `resize`, with nothing but the standard library.

Run it with FUSEE_PASSWORD set to `fusee.api.password`. docs/http.md has the rest.
"""

import json
import logging
import os
import socket
import time
import traceback
import urllib.error
import urllib.request
from typing import Any

URL = os.environ.get("FUSEE_URL", "http://127.0.0.1:8080")
PASSWORD = os.environ["FUSEE_PASSWORD"]
# Locks belong to this name, so no two workers may share it.
WORKER_ID = f"{socket.gethostname()}-{os.getpid()}"
LOCK_MILLIS = 60_000
WAIT_SECONDS = 30

Json = dict[str, Any]
log = logging.getLogger("worker")


def resize(payload: Json) -> Json:
    """Scale a size down until its longer side fits."""
    size: dict[str, int] = payload["size"]
    scale = min(1, payload["longest"] / max(size.values()))
    return {"size": {side: round(length * scale) for side, length in size.items()}}


def call(path: str, body: Json) -> Any:
    """Make one call of the external task API, and return its answer."""
    request = urllib.request.Request(
        f"{URL}/engine-rest/external-task/{path}",
        data=json.dumps({"workerId": WORKER_ID, **body}).encode(),
        headers={"Authorization": f"Bearer {PASSWORD}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=2 * WAIT_SECONDS) as answer:
        return json.loads(answer.read() or "null")


def value_of(variable: Json) -> Any:
    """Read a variable. An object or an array comes as JSON inside a string."""
    return json.loads(variable["value"]) if variable["type"] == "Json" else variable["value"]


def run(task: Json) -> None:
    """Run one task, and report its result or its failure."""
    try:
        result = resize({name: value_of(it) for name, it in task["variables"].items()})
    except Exception as error:
        log.exception("the task %s has failed", task["id"])
        # Without a number of retries, the job's own retry policy decides what follows.
        failure = {"errorMessage": repr(error), "errorDetails": traceback.format_exc()}
        call(f"{task['id']}/failure", failure)
    else:
        variables = {name: {"value": value} for name, value in result.items()}
        call(f"{task['id']}/complete", {"variables": variables})


def main() -> None:
    """Fetch and run tasks until the process is stopped."""
    topics = [{"topicName": "resize", "lockDuration": LOCK_MILLIS}]
    fetch = {"maxTasks": 1, "asyncResponseTimeout": WAIT_SECONDS * 1000, "topics": topics}
    while True:
        try:
            for task in call("fetchAndLock", fetch):
                run(task)
        except OSError as error:
            # A task whose report is lost runs again once its lock has expired.
            cause = error.read().decode() if isinstance(error, urllib.error.HTTPError) else error
            log.warning("a call has failed: %s", cause)
            time.sleep(1)


if __name__ == "__main__":
    logging.basicConfig()
    main()
