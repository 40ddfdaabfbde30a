FROM python:3.13-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/sojourn \
    && /opt/sojourn/bin/pip install --no-cache-dir --constraint constraints.txt '.[postgres,traces]'

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --create-home sojourn \
    && install --directory --owner sojourn --group sojourn --mode 700 /data
COPY --from=build /opt/sojourn /opt/sojourn
ENV PATH=/opt/sojourn/bin:$PATH SOJOURN_LISTEN=0.0.0.0:50051
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 50051

# It speaks plain gRPC. A server with [tls] needs another check, or none.
HEALTHCHECK --start-period=20s CMD ["python", "-c", "import grpc, os, sys; \
from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc; \
port = os.environ['SOJOURN_LISTEN'].rpartition(':')[2]; \
channel = grpc.insecure_channel('127.0.0.1:' + port, [('grpc.enable_http_proxy', 0)]); \
answer = rpc.HealthStub(channel).Check(pb.HealthCheckRequest(), timeout=5); \
sys.exit(answer.status != answer.SERVING)"]

ENTRYPOINT ["sojourn"]
CMD ["serve"]
