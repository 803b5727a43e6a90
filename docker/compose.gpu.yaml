# One replica per GPU: docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
x-cuda: &cuda
  build:
    context: ..
    args:
      VARIANT: cuda
      CUDA: ${CUDA:-13.0}
  environment:
    # Not auto: a replica that cannot see its GPU must stop, not decode slowly.
    CORTEXSERVE_DEVICE: cuda

services:
  replica-1:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${GPU_1:-0}"]}
  replica-2:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, capabilities: [gpu], device_ids: ["${GPU_2:-1}"]}
