"""The parts of scenarios.py: its loads, who runs them, and the table of scenarios."""
