"""The pipeline of `jaxrl control`, from experts to students."""
