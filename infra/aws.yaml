# For `ray up`, once envsubst has filled in the names in braces; see docs/deployment.md.
cluster_name: pcb
auth_mode: token  # `ray up` copies the laptop's token to the nodes
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: ${AWS_DEFAULT_REGION}
  use_internal_ips: true
  cache_stopped_nodes: false  # a stopped node would keep the secrets on its disk

auth: {ssh_user: ubuntu}

docker:
  image: ${IMAGE}
  container_name: pcb
  run_options: ["--init", "--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]

head_node_type: head
available_node_types:
  # On demand: it runs each job's driver and the pipeline's CPU stages.
  head:
    resources: {}
    node_config:
      <<: &every-node
        ImageId: ${AMI}
        SubnetIds: ["${SUBNET}"]
        # Without a group of our own, Ray makes one that opens SSH to the world.
        SecurityGroupIds: ["${SECURITY_GROUP}"]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: pcb-head}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      <<: *every-node
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: pcb-worker}

# MLflow's address and password. S3 needs no keys: the instance roles grant it.
file_mounts:
  ~/secrets: .pcb/aws/secrets

initialization_commands:
  - >-
    aws ecr get-login-password --region ${AWS_DEFAULT_REGION}
    | docker login --username AWS --password-stdin $(echo ${IMAGE} | cut -d/ -f1)

# Ray's defaults would install packages over the image's.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - >-
    set -a && source ~/secrets/env && ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - set -a && source ~/secrets/env && ray start --address=$RAY_HEAD_IP:6379
