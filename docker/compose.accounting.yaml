# Adds slurmdbd and MariaDB to compose.yaml.

x-host: &host
  image: ${ATF_IMAGE}
  entrypoint: [/src/docker/boot]
  init: true
  dns_opt: ["timeout:1"]
  security_opt: ["no-new-privileges:true"]
  environment: {ATF_PROFILES: accounting}
  healthcheck:
    test: [CMD, /src/docker/healthy]
    interval: 30s
    timeout: 20s

services:
  database:
    <<: *host
    hostname: database
    command: [mariadb]
    tmpfs: [/var/lib/mysql]
    volumes: ["database-socket:/run/mysqld"]
  slurmdbd:
    <<: *host
    hostname: slurmdbd
    command: [slurmdbd]
    volumes: ["database-socket:/run/mysqld", "key:/etc/munge", "logs:/var/log/slurm"]

volumes:
  database-socket:
