# Two images, built from the project's root with --target cpu or --target gpu. See docs/deployment.md.

FROM python:3.12-slim AS base
RUN useradd --uid 10001 --create-home graphkiln
COPY pyproject.toml README.md /source/
COPY src /source/src
ARG EXTRAS=s3,gcs
RUN pip install --no-cache-dir "/source[${EXTRAS}]"
# Loopback would be out of reach from outside the container. /tmp is the one folder that must be writable.
ENV GRAPHKILN_ADDRESS=0.0.0.0 XDG_CACHE_HOME=/tmp/cache
EXPOSE 8000 8001 8002
ENTRYPOINT ["graphkiln", "serve"]

FROM base AS gpu
# PyTorch's wheels bring CUDA's libraries, and the host its driver. The kernel compiler needs a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
RUN pip install --no-cache-dir "/source[gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_HOME=/tmp/cache CUDA_CACHE_PATH=/tmp/cache/cuda
USER 10001

FROM base AS cpu
USER 10001
