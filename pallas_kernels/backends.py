BACKENDS = ("auto", "triton", "xla")
