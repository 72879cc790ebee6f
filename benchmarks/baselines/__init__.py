"""The other libraries that the benchmarks compare bertsmith with."""
