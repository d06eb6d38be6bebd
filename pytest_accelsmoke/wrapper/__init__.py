"""`accelsmoke run`: runs a job, and if it fails, tells whether the node or the job is at fault."""
