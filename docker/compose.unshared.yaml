# Gives the submit host of compose.yaml a /work that the nodes cannot see.

services:
  submit:
    volumes: ["own-work:/work"]

volumes:
  own-work:
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=1777}
