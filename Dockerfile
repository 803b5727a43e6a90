# The service, for CUDA by default. For a much smaller image without it: --build-arg VARIANT=cpu.
# docs/deployment.md says how to run it.
FROM python:3.11-slim-bookworm
ARG VARIANT=cuda
ARG CUDA=13.0
ARG TORCH_BUILDS=https://download.pytorch.org/whl

# On CUDA, Triton compiles its launchers when the decoder starts. The base image has Python's headers.
RUN case "$VARIANT" in \
      cuda) apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* ;; \
      cpu) ;; \
      *) echo "VARIANT must be cuda or cpu." >&2; exit 1 ;; \
    esac
RUN useradd --uid 10001 --create-home --home-dir /data cortexserve

ENV PATH=/opt/environment/bin:$PATH
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/source

# torch has a layer of its own, so that a change of the source does not fetch it again. PyPI's is for CUDA 13.0.
COPY constraints.txt ./
RUN python -m venv /opt/environment
RUN build=$([ "$VARIANT" = cpu ] && echo cpu || echo "cu$CUDA" | tr -d .) \
    && if [ "$build" != cu130 ]; then pip install --constraint constraints.txt --no-deps --index-url "$TORCH_BUILDS/$build" torch; fi \
    && pip install --constraint constraints.txt torch

COPY pyproject.toml README.md LICENSE* ./
COPY app app
COPY cortexserve cortexserve
COPY models models
COPY training training
RUN pip wheel --no-deps --wheel-dir /opt/wheel . \
    && pip install --constraint constraints.txt "$(ls /opt/wheel/*.whl)[postgres]"

USER 10001
WORKDIR /data
VOLUME /data
ENV HOME=/data
ENV CORTEXSERVE_DATABASE_URL=sqlite:////data/cortexserve.db
EXPOSE 8000

HEALTHCHECK --interval=10s --timeout=5s --start-period=300s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
# It refuses to start without CORTEXSERVE_API_KEY.
CMD ["cortexserve", "serve", "--host", "0.0.0.0", "--port", "8000"]
