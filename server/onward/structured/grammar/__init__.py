"""From the form that an answer must take to a checked grammar, in llguidance's format."""
