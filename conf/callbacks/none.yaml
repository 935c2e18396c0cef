# No health check, progress output or logged images.
{}
