"""The model that is being served, and its replacement when the champion changes."""

import logging
import threading
import time

import numpy as np

from shardline import storage
from shardline.errors import first_line
from shardline.registry import champion
from shardline.server.metrics import Metrics
from shardline.serving.classifier import Classifier

_POLL_SECONDS = {False: 0.5, True: 10.0}
"""On a disk, and in a bucket."""
_RETRY_SECONDS = 30

_log = logging.getLogger("shardline")


class Served:
    """A request takes `classifier` once, and finishes with it whatever happens meanwhile."""

    def __init__(self, classifier: Classifier, metrics: Metrics) -> None:
        self._metrics = metrics
        self._adopt(classifier)

    def follow(self, root: str) -> None:
        """From now on, in a thread of its own."""
        threading.Thread(target=self._follow, args=(root,), daemon=True).start()

    def _adopt(self, classifier: Classifier) -> None:
        """It has answered once before any request sees it."""
        classifier.predict(np.zeros((32, 32, 3), np.uint8))
        self.classifier = classifier
        self._metrics.now_serving(classifier.id)

    def _follow(self, root: str) -> None:
        failed, failed_at, complaint = None, 0.0, ""
        while True:
            time.sleep(_POLL_SECONDS[storage.is_remote(root)])
            wanted = None
            try:
                wanted = champion.current(root).model
                is_due = wanted != failed or time.monotonic() - failed_at > _RETRY_SECONDS
                if (
                    wanted != self.classifier.id
                    and is_due
                    and (model := champion.model(root, wanted))
                ):
                    self._adopt(Classifier.from_model(model))
                    failed, complaint = None, ""
                    _log.info("Now serving model %s.", wanted)
            except Exception as error:  # noqa: BLE001 - Nothing that a root holds may stop serving.
                failed, failed_at = wanted, time.monotonic()
                self._metrics.failed_changes.inc()
                if complaint != (complaint := first_line(error)):
                    _log.error("Still serving model %s: %s", self.classifier.id, complaint)
