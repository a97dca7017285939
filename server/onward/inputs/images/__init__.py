"""From the `image_url` parts of a chat to its tokens and to the pixels that the worker encodes."""
