# From the repository's root: docker build -f deploy/cpu.Dockerfile -t onward:cpu .
FROM python:3.11-slim-bookworm

# For --ray-address: --build-arg EXTRAS=ray
ARG EXTRAS
# torch's CPU build goes first, or pip would bring several GB of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,target=/src --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /src/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"

RUN useradd --uid 10001 --create-home onward \
    && install --directory --owner onward --group onward /cache/models /cache/kernels
USER 10001
ENV HF_HOME=/cache/models XDG_CACHE_HOME=/cache/kernels
VOLUME /cache/models /cache/kernels

EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["onward", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
