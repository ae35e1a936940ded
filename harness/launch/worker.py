"""One job in a process of its own: `python -m cilbench.launch.worker`, with the job as a line of JSON on input."""

import os
import signal
import sys
import threading

from cilbench.engine.process import own_the_process
from cilbench.launch.one_run import execute
from cilbench.messages import show_messages
from cilbench.planning.job import Job
from cilbench.protocols.errors import Stopped
from cilbench.records.record import Record


def work(job: Job) -> Record:
    show_messages()
    own_the_process()
    return execute(job)


def _stop_with_parent() -> None:
    """The parent holds our input open. However it ends, even by SIGKILL, we then save and go."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    given = Job.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        work(given)
    except Stopped as stop:
        sys.exit(128 + stop.signal_number)
