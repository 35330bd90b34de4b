"""The program that asks a job's cards. It is copied to the work folder; atf.gpu.asking runs it."""
