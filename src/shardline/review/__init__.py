"""The images that wait for a person, finding more like some, and the page for deciding."""
