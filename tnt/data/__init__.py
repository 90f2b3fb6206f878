"""Reading images, class folders and splits, and turning images into inputs."""
