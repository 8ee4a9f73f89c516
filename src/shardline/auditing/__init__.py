"""What a model's features say about the images: wrong labels, outliers and copies."""
