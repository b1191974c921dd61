"""`parallel.engine=deepspeed`: our model and loop under ZeRO. Call `import_deepspeed` first."""
