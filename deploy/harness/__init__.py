"""What the load-test scripts share."""
