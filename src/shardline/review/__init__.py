"""Human review: the queues of images to label, similarity search, and the review page."""
