"""cleanlab's rankings, from a cross-validated logistic regression on the given features."""

import json
import sys

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

given = np.load(sys.argv[1])
features, labels = scale(given["features"]), given["labels"].astype(int)
head = LogisticRegression(C=0.01, max_iter=300)
probabilities = cross_val_predict(head, features, labels, cv=5, method="predict_proba")
scores = {
    f"cleanlab, {method}": get_label_quality_scores(labels, probabilities, method=method)
    for method in ("self_confidence", "normalized_margin")
}
print(json.dumps({name: np.argsort(values).tolist() for name, values in scores.items()}))
