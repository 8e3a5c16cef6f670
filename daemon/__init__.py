"""The service: configuration, the single writer, gRPC, reconciling and metrics."""
