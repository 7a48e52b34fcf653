"""The hosts, links and programs that the end-to-end tests, the soak and the benchmark share."""
