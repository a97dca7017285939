"""Checks of the recurrent operations."""

from onward_worker.doctor.check import Check

CHECKS: tuple[Check, ...] = ()
