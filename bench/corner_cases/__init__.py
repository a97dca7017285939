"""The parts of corners.py: its jobs, who runs them, and the table of cases."""
