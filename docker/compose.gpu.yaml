# Gives the learner the NVIDIA GPUs, and an image of its own with torch for CUDA:
#   docker compose -f compose.yaml -f docker/compose.gpu.yaml up

services:
  learner:
    image: ${COMPOSE_PROJECT_NAME}-muster-gpu
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        EXTRAS: ${MUSTER_EXTRAS:-}
        TORCH_INDEX: ${MUSTER_GPU_TORCH_INDEX:-https://pypi.org/simple}
    command:
      - learner
      - --coordinator=http://coordinator:7470
      - --config=${MUSTER_CONFIG:-cartpole_ppo}
      - --status-port=7470
      - --essential
      - --device=cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all  # with a number, every replica would get the same first ones
              capabilities: [gpu]
