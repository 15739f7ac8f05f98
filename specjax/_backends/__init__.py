"""What an operation needs to run on `xla`, `ffi` or `pallas`."""
