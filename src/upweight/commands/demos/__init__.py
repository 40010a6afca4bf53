"""`demo`: whole runs on small real models, made with the commands that users have."""
