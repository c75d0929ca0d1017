"""`runstore check-resume`: proof that a script resumes exactly, from running it."""
