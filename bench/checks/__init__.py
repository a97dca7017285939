"""Checks of onward with tools that others wrote."""
