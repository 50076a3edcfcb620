"""Where envs run: in the collector, in a process each, or in EnvPool."""
