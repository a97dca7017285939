"""The worker process."""

import gc

from setproctitle import setproctitle

from onward_protocol.control import WorkerConfig
from onward_protocol.hub.model_files import ask_ahead
from onward_protocol.runtime import logs, process
from onward_worker import host


def main(config: WorkerConfig) -> None:
    setproctitle(f"onward-worker-{config.rank.local_index}")
    if config.standalone:  # Otherwise its parent drains what it writes.
        logs.protect(logs.STDOUT, logs.STDERR)
    host.take_share(config.rank.local_index, config.rank.local_count)
    host.sleep_when_idle()
    gc.disable()  # Importing and loading make little garbage, and many objects to search.
    ask_ahead(config.model, config.pins.model or config.revision)  # While torch is imported.
    from onward_worker.service import serve

    gc.freeze()
    serve(config)


if __name__ == "__main__":
    process.run("onward-worker", WorkerConfig, main)
