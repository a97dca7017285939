"""The doctor's process."""

from onward_protocol.control import DoctorConfig
from onward_protocol.runtime import process
from onward_worker import host


def main(config: DoctorConfig) -> None:
    host.sleep_when_idle()
    from onward_worker.doctor.report import examine

    examine(config)


if __name__ == "__main__":
    process.run("onward-doctor", DoctorConfig, main)
