"""What turns the algorithm into a job. A reader of the algorithm can skip it."""
