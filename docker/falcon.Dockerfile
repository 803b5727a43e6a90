# The image for a FALCON M1 submission. Build it from the repository's root; see docs/falcon.md.
FROM python:3.11-slim

# On CUDA, Triton compiles its launchers when the decoder starts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# The host is EvalAI's, so the default is the build that accepts the oldest drivers and cards.
ARG CUDA=12.6
ARG TORCH_BUILDS=https://download.pytorch.org/whl
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt --no-deps --index-url "$TORCH_BUILDS/cu$(echo "$CUDA" | tr -d .)" torch

COPY pyproject.toml README.md /source/
COPY app /source/app
COPY cortexserve /source/cortexserve
COPY models /source/models
COPY training /source/training
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[falcon]"

ARG BUNDLE=runs/bundle
COPY ${BUNDLE} /bundle

# EvalAI fixes the two paths.
ENV PREDICTION_PATH=/submission/submission.csv
ENV EVAL_DATA_PATH=/dataset/evaluation_data
ENV BUNDLE_PATH=/bundle
ENV EVALUATION_LOC=remote
ARG PHASE=test
ENV PHASE=${PHASE}

CMD ["/bin/sh", "-c", "exec python -m training.falcon run --bundle \"$BUNDLE_PATH\" --evaluation \"$EVALUATION_LOC\" --phase \"$PHASE\""]
