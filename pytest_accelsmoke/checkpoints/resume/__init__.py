"""What a job reads beside the weights when it resumes, and which step of a run it can resume from."""
