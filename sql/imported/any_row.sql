SELECT one FROM counted
