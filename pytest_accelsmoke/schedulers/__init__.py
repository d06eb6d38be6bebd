"""The hooks for Slurm, Kubernetes and systemd, and the site's policy on what they drain."""
