"""A call-centre assistant that is finished by another worker when its own is killed."""
