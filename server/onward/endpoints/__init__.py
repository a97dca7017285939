"""Request and reply bodies in the shapes of OpenAI's API, with no HTTP."""
