# A controller, two compute nodes and a submit host. docker/run starts and removes it.

x-host: &host
  image: ${ATF_IMAGE}
  entrypoint: [/src/docker/boot]
  init: true
  # The engine leaves a question for an unknown name unanswered.
  dns_opt: ["timeout:1"]
  security_opt: ["no-new-privileges:true"]
  # Slurm closes every possible descriptor before it starts a task.
  ulimits: {nofile: 8192}
  environment: &environment
    ATF_PROFILES: ${ATF_PROFILES:-}
  tmpfs: [/run, "/tmp:exec,mode=1777", "/var/spool/slurmd:exec,mode=755"]
  volumes: ["key:/etc/munge", "work:/work", "logs:/var/log/slurm"]
  healthcheck:
    test: [CMD, /src/docker/healthy]
    interval: 30s
    timeout: 20s

services:
  controller:
    <<: *host
    hostname: controller
    command: [slurmctld]
  gpu-node-1:
    <<: *host
    hostname: gpu-node-1
    command: [slurmd]
  gpu-node-2:
    <<: *host
    hostname: gpu-node-2
    command: [slurmd]
  submit:
    <<: *host
    hostname: submit
    command: [submit]
    environment:
      <<: *environment
      # Nobody shares this controller, so it may be asked more often than a site's.
      PYTEST_ADDOPTS: >-
        --atf-cluster=attach --atf-workdir=/work --atf-query-rate=50 -o testpaths=testsuite

networks:
  default:
    internal: true

volumes:
  key:
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=0700}
  work:
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=1777}
  logs:
