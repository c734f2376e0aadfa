"""What is on disk: repositories, configs, warm-up requests and the engine cache."""
