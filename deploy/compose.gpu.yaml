# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
services:
  onward:
    image: onward:gpu
    build:
      dockerfile: deploy/gpu.Dockerfile
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
