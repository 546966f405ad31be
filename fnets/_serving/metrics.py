"""What `GET /metrics` reports. No label comes from a request."""

import prometheus_client

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_EXAMPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self) -> None:
        registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        self._registry = registry
        self.requests = prometheus_client.Counter(
            "fnets_requests", "Requests to the model.", ["path", "status"], registry=registry
        )
        self.seconds = prometheus_client.Histogram(
            "fnets_request_seconds", "From a request to its answer.", ["path"], buckets=_SECONDS, registry=registry
        )
        self.batches = prometheus_client.Histogram(
            "fnets_batch_examples", "Examples that ran together.", buckets=_EXAMPLES, registry=registry
        )
        self.queue = prometheus_client.Gauge(
            "fnets_queue_requests", "Requests that are accepted and not yet answered.", registry=registry
        )
        self.warm = prometheus_client.Gauge("fnets_warm", "1 once every shape is compiled.", registry=registry)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
