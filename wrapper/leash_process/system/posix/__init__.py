"""What Linux and macOS share: forks, signals and descriptors."""
