# Shows a folder of the host to the tests.

services:
  submit:
    volumes:
      - {type: bind, source: "${ATF_MOUNT}", target: /mnt, read_only: true}
