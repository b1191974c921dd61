"""The processes of a job: starting them together, watching them, and ending them."""
