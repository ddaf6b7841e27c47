# From the top of the repository:
#   docker build -f docker/Dockerfile -t gpubp .                       GPU, CUDA 13
#   docker build -f docker/Dockerfile -t gpubp --build-arg CUDA=12 .   GPU, CUDA 12
#   docker build -f docker/Dockerfile -t gpubp:cpu --target cpu .      CPU only
# CUDA comes as wheels and the driver from the host, so the base needs only Python and glibc.
ARG BASE=python:3.14-slim

FROM ${BASE} AS python
ENV PATH=/opt/gpubp/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/gpubp

FROM python AS wheel
COPY pyproject.toml README.md /src/
COPY gpubp /src/gpubp
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

FROM python AS runtime
# Under --user the process has no home of its own, so every user may write to these.
RUN useradd --uid 1000 --no-create-home --home-dir /tmp gpubp \
    && install -d -m 1777 /cache /data
ENV HOME=/tmp \
    NUMBA_CACHE_DIR=/cache/numba
WORKDIR /data
ENTRYPOINT ["gpubp"]
CMD ["--help"]

FROM runtime AS cpu
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "mpich==5.*" "$(echo /wheel/*.whl)[plot,onnx,numba,mpi]"
USER 1000

FROM runtime AS gpu
ARG CUDA=13
# pip only warns of an extra that does not exist, and would build an image without CUDA.
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    case "$CUDA" in 12 | 13) ;; *) echo "CUDA must be 12 or 13, not $CUDA" >&2; exit 1 ;; esac \
    && pip install --no-cache-dir "mpich==5.*" "$(echo /wheel/*.whl)[plot,onnx,numba,mpi,cuda$CUDA]"
ENV CUPY_CACHE_DIR=/cache \
    CUDA_CACHE_PATH=/cache/driver \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
