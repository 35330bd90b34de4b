# In place of compose.yaml: one host with Slurm's programs and no cluster. Tests start their own.

services:
  submit:
    image: ${ATF_IMAGE}
    command: [sleep, infinity]
    init: true
    # There is no other host, and the engine would leave each question for one unanswered.
    dns_opt: ["attempts:0"]
    security_opt: ["no-new-privileges:true"]
    ulimits: {nofile: 8192}
    tmpfs: ["/tmp:exec,mode=1777"]

networks:
  default:
    internal: true
