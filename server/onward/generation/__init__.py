"""From a prompt to typed events, or to logits. It knows no API's requests or JSON."""
