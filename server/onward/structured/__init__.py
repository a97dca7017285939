"""Structured output: chat and tool formats, their parser, and the grammars that enforce them."""
