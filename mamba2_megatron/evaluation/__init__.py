"""`m2m eval`: perplexity on token files, and lm-evaluation-harness tasks."""
