"""Ranks that run one model together."""
