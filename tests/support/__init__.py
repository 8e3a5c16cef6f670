"""What the tests share: builders, fakes and ways to run the real thing."""
