# In place of compose.yaml: one host with Slurm's programs and no cluster. Tests start their own.

services:
  submit:
    image: ${ATF_IMAGE:-slurm-atf-suite:24.11}
    command: [sleep, infinity]
    init: true
    dns_opt: ["timeout:1"]
    security_opt: ["no-new-privileges:true"]
    ulimits: {nofile: 8192}
    tmpfs: ["/tmp:exec,mode=1777"]

networks:
  default:
    internal: true
