# Ray, MLflow, PostgreSQL and S3 on one machine. The secrets come from infra/.env;
# docs/deployment.md has the command that writes it.
name: pcb

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?see docs/deployment.md}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?see docs/deployment.md}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-own-image: &own-image
  image: pcb-trainer
  pull_policy: never  # built from infra/Dockerfile; the name is not ours in any registry
  init: true

x-ray-node: &ray-node
  <<: *own-image
  restart: unless-stopped
  shm_size: 4gb  # for Ray's object store and NCCL; Docker's default is 64 MB
  ulimits: {nofile: 65536}
  environment:
    <<: *s3-client
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?see docs/deployment.md}
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?see docs/deployment.md}

x-patience: &patience {interval: 10s, timeout: 5s, start_period: 2m}

services:
  head:
    <<: *ray-node
    command: >-
      ray start --block --head --port=6379 --dashboard-host=0.0.0.0
      --object-store-memory=1000000000
    # It also runs each job's driver and the pipeline's CPU stages.
    cpus: 4
    mem_limit: 8gb
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      <<: *patience
      test: wget -q -O /dev/null http://127.0.0.1:8265/api/gcs_healthz
    depends_on:
      mlflow: {condition: service_healthy}

  worker:
    <<: *ray-node
    command: ray start --block --address=head:6379 --object-store-memory=1000000000
    cpus: ${WORKER_CPUS:-2}  # without a limit, each worker would offer Ray all the machine's cores
    depends_on:
      head: {condition: service_healthy}

  mlflow:
    <<: *own-image
    restart: unless-stopped
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 1 --app-name basic-auth
      --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
      --backend-store-uri postgresql:///mlflow --artifacts-destination s3://pcb/mlflow
    environment:
      <<: *s3-client
      PGHOST: postgres
      PGUSER: mlflow
      PGPASSWORD: ${PGPASSWORD:?see docs/deployment.md}
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?see docs/deployment.md}
      MLFLOW_FLASK_SERVER_SECRET_KEY: &signing-key ${SIGNING_KEY:?see docs/deployment.md}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    networks: [default, database]
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      <<: *patience
      test: wget -q -O /dev/null http://127.0.0.1:5000/health
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_DB: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?see docs/deployment.md}
      POSTGRES_INITDB_ARGS: --auth=scram-sha-256
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *patience
      test: pg_isready --host=127.0.0.1 --username=mlflow

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway listens beyond the container's loopback address.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
      -master.telemetry=false -master.raftHashicorp -master.volumePreallocate=false
      -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0
    environment:
      <<: *s3-keys
      # Without these keys, its other ports serve every object to anyone.
      WEED_JWT_SIGNING_KEY: *signing-key
      WEED_JWT_SIGNING_READ_KEY: *signing-key
      WEED_JWT_FILER_SIGNING_KEY: *signing-key
      WEED_JWT_FILER_SIGNING_READ_KEY: *signing-key
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *patience
      test: wget -q -O /dev/null http://127.0.0.1:8333/healthz

  bucket:
    <<: *own-image
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "pcb" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="pcb")
    environment: *s3-client
    depends_on:
      s3: {condition: service_healthy}

networks:
  database: {internal: true}

volumes:
  postgres:
  s3:
