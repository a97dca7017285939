# From the repository's root: docker build -f deploy/gpu.Dockerfile -t onward:gpu .
# torch's wheel brings the CUDA libraries, and NVIDIA's container runtime mounts the driver.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
# For --ray-address: --build-arg EXTRAS=ray
ARG EXTRAS
RUN --mount=type=bind,target=/src --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"

RUN useradd --uid 10001 --create-home onward \
    && install --directory --owner onward --group onward /cache/models /cache/kernels
USER 10001
ENV HF_HOME=/cache/models XDG_CACHE_HOME=/cache/kernels TRITON_CACHE_DIR=/cache/kernels/triton
# Some clusters mount the driver's libraries outside the loader's path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /cache/models /cache/kernels

EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
# With the device named, a container that was given no GPU fails instead of serving slowly.
ENTRYPOINT ["onward", "serve", "--host", "0.0.0.0", "--device", "cuda"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
