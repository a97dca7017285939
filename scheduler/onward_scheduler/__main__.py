from onward_protocol.requests import SchedulerConfig
from onward_protocol.runtime import process
from onward_scheduler.service import serve

process.run("onward-scheduler", SchedulerConfig, serve)
