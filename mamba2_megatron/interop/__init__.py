"""Models in and out: Hugging Face and mamba_ssm. Our layer in other libraries' models."""
