"""Models in and out: Hugging Face, mamba_ssm and lm-evaluation-harness."""
