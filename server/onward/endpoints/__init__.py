"""A module for each API, with its schema, its preparation and its writer, and no HTTP."""
