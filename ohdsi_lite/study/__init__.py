"""Study and site files, and the questions that they ask."""
