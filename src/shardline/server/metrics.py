"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector


class Metrics:
    """No label's value comes from a request, so a client cannot make them grow."""

    def __init__(self) -> None:
        self.registry = kept = CollectorRegistry()
        ProcessCollector(registry=kept)
        self.requests = Counter("shardline_requests", "For predictions.", ["status"], registry=kept)
        self.seconds = Histogram("shardline_request_seconds", "Of those answered.", registry=kept)
        self.under_way = Gauge("shardline_requests_under_way", "Admitted.", registry=kept)
        self.images = Counter("shardline_images", "In requests.", ["outcome"], registry=kept)
        self.labels = Counter("shardline_labels", "The likeliest.", ["label"], registry=kept)
        self.failed_changes = Counter(
            "shardline_failed_model_changes", "Attempts to load a new champion.", registry=kept
        )
        self._model = Info("shardline_model", "The one being served.", registry=kept)

    def now_serving(self, model: str) -> None:
        """Names the model."""
        self._model.info({"model": model})

    def count(self, row: dict[str, object]) -> None:
        """One image's row of a reply."""
        if "error" in row:
            self.images.labels("unreadable").inc()
        else:
            self.images.labels("needs_review" if row["needs_review"] else "answered").inc()
            self.labels.labels(row["label"]).inc()
