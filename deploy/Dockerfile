# Adds pytest-accelsmoke to a job's image, beside the torch that is already there. From the top of a clone:
#   docker build -f deploy/Dockerfile --build-arg IMAGE=your-training-image -t your-training-image-checked .
ARG IMAGE
FROM ${IMAGE}
# The Python that has the job's torch.
ARG PYTHON=python3

COPY pyproject.toml README.md LICENSE /tmp/accelsmoke/
COPY pytest_accelsmoke /tmp/accelsmoke/pytest_accelsmoke
COPY deploy /tmp/accelsmoke/deploy
# The package does not depend on torch, so the image's own is left as it is.
RUN "$PYTHON" -m pip install --no-cache-dir /tmp/accelsmoke && "$PYTHON" -m pytest_accelsmoke --version
