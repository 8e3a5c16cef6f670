"""The ledger as a file: encoding, checksums, durable replacement and import."""
