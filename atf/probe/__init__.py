"""The program that asks a job's cards. It is copied to the work folder; atf.gpu.asking runs it."""

SERVICES = ("nvidia-cuda-mps-server", "nv-hostengine", "Xorg")
"""They sit on a card on behalf of others. An MPS server's clients are listed for themselves."""
