"""Running a stored or exported model: the extractor, `Classifier`, bulk prediction and HTTP."""
