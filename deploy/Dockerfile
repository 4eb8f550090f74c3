# From the repository's root: docker build -f deploy/Dockerfile -t specserve .
FROM python:3.11-bookworm AS build
COPY . /source
# For an image without CUDA, which is gigabytes smaller: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX
RUN python -m venv /opt/specserve \
    && /opt/specserve/bin/pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -c /source/constraints.txt torch \
    && /opt/specserve/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[ray]"

FROM python:3.11-slim-bookworm
# Triton compiles its launchers at run time, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -r /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home specserve && install -d -o specserve /cache
COPY --from=build /opt/specserve /opt/specserve
ENV PATH=/opt/specserve/bin:$PATH HF_HOME=/cache/huggingface SPECSERVE_CACHE=/cache/specserve \
    RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
USER 1000
WORKDIR /home/specserve
EXPOSE 8000
ENTRYPOINT ["specserve"]
CMD ["--help"]
