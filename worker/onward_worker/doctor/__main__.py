"""The doctor's process."""

from onward_protocol.control import DoctorConfig
from onward_protocol.runtime import process
from onward_worker.__main__ import sleep_when_idle


def main(config: DoctorConfig) -> None:
    sleep_when_idle()
    from onward_worker.doctor.report import examine

    examine(config)


if __name__ == "__main__":
    process.run("onward-doctor", DoctorConfig, main)
