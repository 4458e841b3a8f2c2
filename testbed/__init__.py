"""Made-up data, servers and drivers that the tests and the benchmarks share."""
