"""What a user's job script will get: `atf try`. Nothing of a script is ever run."""
