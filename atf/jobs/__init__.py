"""Jobs and steps that report what they were given and hold it until they are released."""
