"""Running a study: `pipeline` reads as the whole of it."""
