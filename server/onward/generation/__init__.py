"""From a plan to text, logprobs and logits, with no HTTP."""
