# From the repository's root: docker build -f examples/deployment/Dockerfile -t vllm-patches .
# This image has not been built by the project's tests.
ARG VLLM_VERSION=v0.36.0
FROM vllm/vllm-openai:${VLLM_VERSION}

COPY . /opt/vllm-patches
RUN python3 -m pip install --no-cache-dir /opt/vllm-patches
