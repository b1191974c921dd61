"""Generating text: a chunked pass over the prompts, and then one token at a time."""
