# From the repository's root: docker build -f deploy/Dockerfile -t thunkd .
# The driver comes from the host, through the NVIDIA Container Toolkit. The other CUDA libraries are wheels.
FROM python:3.14-slim AS build
ARG EXTRAS=cuda
COPY pyproject.toml README.md /source/
COPY proto /source/proto
COPY client /source/client
COPY server /source/server
RUN python -m venv /opt/thunkd && /opt/thunkd/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home thunkd && install --directory --owner thunkd --mode 700 /var/cache/thunkd
COPY --from=build /opt/thunkd /opt/thunkd
# On this address the server will not start until it is given TLS and credentials.
ENV PATH=/opt/thunkd/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    THUNKD_LISTEN=0.0.0.0:7070 \
    THUNKD_METRICS_LISTEN=0.0.0.0:7071 \
    THUNKD_CACHE_DIR=/var/cache/thunkd
USER 10001
EXPOSE 7070 7071
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7071/readyz')"]
ENTRYPOINT ["thunkd"]
CMD ["serve"]
