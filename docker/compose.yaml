# Two replicas on the CPU behind nginx, sharing PostgreSQL. See docs/deployment.md.

x-replica: &replica
  # No image name: two builds of one tag collide. The replicas still share their layers.
  build:
    context: ..
    args:
      VARIANT: cpu
  environment:
    CORTEXSERVE_API_KEY: ${CORTEXSERVE_API_KEY:?set it, for example from openssl rand -hex 32}
    CORTEXSERVE_DATABASE_URL: postgresql://cortexserve@database/cortexserve
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it, for example from openssl rand -hex 32}
    CORTEXSERVE_DECODER: ${CORTEXSERVE_DECODER:-linear}
    CORTEXSERVE_CONNECTOME: ${CORTEXSERVE_CONNECTOME:-networks}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    # In the short form, Docker would create a missing folder as root, where training cannot write.
    - type: bind
      source: ${CHECKPOINTS:-../runs}
      target: /checkpoints
      read_only: true
  depends_on:
    database:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 15s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  replica-1: *replica
  replica-2: *replica

  proxy:
    image: nginx:1.28-alpine
    user: nginx
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8080
    depends_on:
      replica-1:
        condition: service_healthy
      replica-2:
        condition: service_healthy
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  database:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: cortexserve
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it, for example from openssl rand -hex 32}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first fills the volume listens on its Unix socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, cortexserve]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  database:
