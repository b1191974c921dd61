"""`m2m check`: proving and measuring the machines of a job before a long run."""
