"""Checks of the expert operations."""

from onward_worker.doctor.check import Check

CHECKS: tuple[Check, ...] = ()
