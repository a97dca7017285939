"""From an output spec to a checked grammar, in llguidance's format."""
