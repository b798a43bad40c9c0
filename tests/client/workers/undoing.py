"""A worker whose runs fail at the fourth of five steps in Gitea.

It reports in lines of JSON. A run that has failed waits until its id comes on the standard input.
"""

import json
import os
import sys
import threading
from contextlib import suppress

from effect_client import Client, RunFailed

NOTES = "/repos/ann/notes"


def report(*words):
    os.write(1, json.dumps(words).encode() + b"\n")


def release(run, failed):
    made = []

    def step(method, path, **body):
        answer = run.call("git", method, NOTES + path, json=body)
        if not answer.ok:
            failed(run.id, made)
            raise RunFailed(f"Gitea answered {answer.status_code} to {method} {path}.")
        return answer.json()

    milestone = step("POST", "/milestones", title=run.id)["id"]
    issue = step("POST", "/issues", title=run.id, milestone=milestone)["number"]
    comment = step("POST", f"/issues/{issue}/comments", body=run.id)["id"]
    made += [f"/milestones/{milestone}", f"/issues/{issue}", f"/issues/comments/{comment}"]
    step("POST", "/labels", name=run.id, color="no colour")
    step("POST", "/milestones", title=f"after {run.id}")


def durable(client, failed=lambda *_: None):
    @client.durable(undo_on_failure=True)
    def release_or_undo(run):
        release(run, failed)

    return release_or_undo


def main(style, url, token, *run_ids):
    client = Client(url, token)
    may_go_on = {run_id: threading.Event() for run_id in run_ids}
    stepping = threading.Lock()  # Gitea's SQLite has a single writer

    def failed(run_id, made):
        report(run_id, made)
        stepping.release()
        may_go_on[run_id].wait()

    def as_function(run_id):
        with suppress(RunFailed):
            durable(client, failed)(run_id)

    def as_block(run_id):
        with client.run(run_id) as run:
            try:
                release(run, failed)
            except RunFailed:
                undone = run.undo()
        report(run_id, str(undone))

    def crash(error):
        threading.__excepthook__(error)
        os._exit(1)

    threading.excepthook = crash
    for run_id in run_ids:
        stepping.acquire()
        threading.Thread(
            target=as_block if style == "block" else as_function, args=[run_id]
        ).start()
    for line in sys.stdin:
        may_go_on[line.strip()].set()


if __name__ == "__main__":
    main(*sys.argv[1:])
