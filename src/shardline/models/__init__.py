"""What `model.name` names: backbones and their weights, networks from scratch, users' own code."""
