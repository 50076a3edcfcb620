# `docker compose up` trains CartPole with a coordinator, a learner and two collectors.
# MUSTER_CONFIG picks another config from configs/, and the results go to runs/. See docs/docker.md.

x-role: &role
  image: ${COMPOSE_PROJECT_NAME}-muster
  pull_policy: never
  init: true
  user: root  # for the entrypoint, which becomes the owner of this checkout before it starts Muster
  entrypoint: [python, docker/entrypoint.py]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    MUSTER_TOKEN: ${MUSTER_TOKEN:-}
    MUSTER_TOKEN_FILE: /muster/runs/token
  volumes:
    - ./configs:/muster/configs:ro
    - ./runs:/muster/runs
    - presence:/run/muster
  stop_grace_period: 40s
  healthcheck:
    test:
      - CMD
      - python
      - -Sc
      - >-
        import http.client; link = http.client.HTTPConnection("127.0.0.1", 7470);
        link.request("GET", "/healthz"); assert link.getresponse().status == 200
    interval: 3s
    timeout: 10s
    start_period: 2m

x-worker: &worker
  <<: *role
  restart: on-failure:10
  depends_on:
    coordinator:
      condition: service_healthy

services:
  coordinator:
    <<: *role
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        EXTRAS: ${MUSTER_EXTRAS:-}
        TORCH_INDEX: ${MUSTER_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
    hostname: coordinator
    environment:  # for `tracking`. One without a value is passed on if your shell has it
      <<: *environment
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_MODE:
      MLFLOW_TRACKING_URI:
      MLFLOW_TRACKING_TOKEN:
      MLFLOW_TRACKING_USERNAME:
      MLFLOW_TRACKING_PASSWORD:
      MLFLOW_EXPERIMENT_NAME:
    command: [coordinator, "${MUSTER_CONFIG:-cartpole_ppo}", --resume, --host=0.0.0.0]
    restart: "no"  # the entrypoint restarts it after a crash, and lets it go after a bad config or a failed run
    ports:
      - 127.0.0.1:${MUSTER_PORT:-7470}:7470

  learner:
    <<: *worker
    command:
      - learner
      - --coordinator=http://coordinator:7470
      - --config=${MUSTER_CONFIG:-cartpole_ppo}
      - --status-port=7470
      - --essential

  collector:
    <<: *worker
    command:
      - collector
      - --coordinator=http://coordinator:7470
      - --config=${MUSTER_CONFIG:-cartpole_ppo}
      - --status-port=7470
      - --essential
    deploy:
      replicas: 2

volumes:
  presence:
