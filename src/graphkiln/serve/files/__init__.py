"""What is on disk or in object storage: repositories, configs, warm-up requests and the engine cache."""
