"""What a study gives a paper: its protocol beforehand, and its figures and tables afterwards."""
