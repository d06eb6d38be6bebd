"""Put on the job's PYTHONPATH, for its `sitecustomize`."""
