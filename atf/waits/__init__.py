"""Why a job waits, and which GPUs are stranded: for `atf why`, the doctor and our own jobs."""
