"""Why a job waits or ended badly. Pure: records in, causes out."""
