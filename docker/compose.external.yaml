# One collector, which external simulators dial at 127.0.0.1:7480:
#   MUSTER_CONFIG=cartpole_external docker compose -f compose.yaml -f docker/compose.external.yaml up

services:
  collector:
    command:
      - collector
      - --coordinator=http://coordinator:7470
      - --config=${MUSTER_CONFIG:?name a config whose env.manager is external}
      - --status-port=7470
      - --essential
      - --listen=0.0.0.0:7480
    ports:
      - 127.0.0.1:${MUSTER_SIMULATOR_PORT:-7480}:7480
    deploy:
      replicas: 1
