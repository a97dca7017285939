"""Keeps each open sequence on some replica, and brings its rows back."""
