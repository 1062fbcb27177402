"""What the operations run on: dispatch, backends, thread programs and their PTX, the CPU's cores, and Metal."""
