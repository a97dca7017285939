"""The HTTP interface, in the shape of OpenAI's."""
