"""Prometheus metrics, under vLLM's names and labels so that its dashboards work."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fuseplane.frontend.engine_thread import EngineThread, OutputCollector

_LABELS = ("model_name", "engine")
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 5, 7.5)]
_COUNTS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    """Counts from the moment when it is made, so a warm-up leaves no trace."""

    def __init__(self, thread: EngineThread, model_name: str) -> None:
        self._thread = thread
        self._baselines = thread.replica_stats
        self._labels = [(model_name, str(replica)) for replica in range(len(self._baselines))]
        self._registry = CollectorRegistry()
        finished = Counter(
            "vllm:request_success", "Choices finished.", [*_LABELS, "finished_reason"], registry=self._registry
        )
        reasons = "stop", "length", "abort", "error"
        self._finished = [{why: finished.labels(*labels, why) for why in reasons} for labels in self._labels]
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._token_gaps = [
            self._histogram(name, "From one token to the next.")
            for name in ("inter_token_latency_seconds", "time_per_output_token_seconds")  # the second is the older
        ]
        self._token_time = self._histogram("request_time_per_output_token_seconds", "A request's mean time per token.")
        self._total_time = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue_time = self._histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill_time = self._histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode_time = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self._running_time = self._histogram("request_inference_time_seconds", "From the first step to the last token.")
        self._prompt_length = self._histogram("request_prompt_tokens", "A request's prompt tokens.", _COUNTS)
        self._output_length = self._histogram("request_generation_tokens", "A request's generated tokens.", _COUNTS)
        self._longest = self._histogram("request_max_num_generation_tokens", "Its longest choice's tokens.", _COUNTS)
        self._n = self._histogram("request_params_n", "A request's n.", _COUNTS[:8])
        self._max_tokens = self._histogram("request_params_max_tokens", "A request's max_tokens.", _COUNTS)
        names = ("block_size", "enable_prefix_caching", "gpu_memory_utilization")
        cache = {name: str(getattr(thread.engine.settings, name)) for name in names}
        info = Info("vllm:cache_config", "The cache's settings.", ["engine"], registry=self._registry)
        for replica, stats in enumerate(self._baselines):
            info.labels(replica).info(cache | {"num_gpu_blocks": str(stats.num_blocks)})
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        thread.observer = self._observe

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        replicas = list(zip(self._labels, self._thread.replica_stats, self._baselines, strict=True))
        gauges = [
            ("num_requests_running", "Sequences in the batch.", "num_running"),
            ("num_requests_waiting", "Sequences in the queue.", "num_waiting"),
            ("kv_cache_usage_perc", "Share of the cache that requests hold, from 0 to 1.", "cache_usage"),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", "cache_usage"),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens of requests that were computed.", "prompt_tokens"),
            ("generation_tokens", "Tokens generated.", "generated_tokens"),
            ("prefix_cache_queries", "Prompt tokens looked up.", "prefix_queried_tokens"),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", "prefix_hit_tokens"),
            ("num_preemptions", "Sequences preempted.", "preemptions"),
        ]
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, about, field in rows:
                family = kind(f"vllm:{name}", about, labels=_LABELS)
                for labels, now, then in replicas:
                    family.add_metric(labels, getattr(now, field) - (getattr(then, field) if rows is counters else 0))
                yield family

    def _histogram(self, name: str, about: str, buckets: Sequence[float] = _SECONDS) -> list[Histogram]:
        """One for each replica."""
        family = Histogram(f"vllm:{name}", about, _LABELS, registry=self._registry, buckets=buckets)
        return [family.labels(*labels) for labels in self._labels]

    def _observe(self, collector: OutputCollector, now: float) -> None:
        request, before = collector.request, collector.progress.marks
        replica = request.new.replica or 0
        lengths = [len(completion.token_ids) for completion in request.completions]
        if gained := sum(lengths) - sum(mark.num_tokens for mark in before):
            if collector.last_token_time is not None:
                for histogram in self._token_gaps:
                    histogram[replica].observe(now - collector.last_token_time)
            collector.last_token_time = now
        was_computed = gained or request.completions[0].finish_reason != "abort"
        if not before and was_computed:
            self._first_token[replica].observe(now - request.metrics.arrival_time)
        if request.finished:
            self._observe_end(collector, replica, lengths, now)

    def _observe_end(self, collector: OutputCollector, replica: int, lengths: list[int], now: float) -> None:
        request = collector.request
        reasons = [completion.finish_reason or "abort" for completion in request.completions]
        for reason in reasons:
            self._finished[replica][reason].inc()
        if "abort" in reasons:  # its times say when the client left, and nothing about the server
            return
        arrival, first = request.metrics.arrival_time, request.metrics.first_token_time or now
        scheduled = request.scheduled_time or first
        self._total_time[replica].observe(now - arrival)
        self._queue_time[replica].observe(scheduled - arrival)
        self._prefill_time[replica].observe(first - scheduled)
        self._decode_time[replica].observe(now - first)
        self._running_time[replica].observe(now - scheduled)
        if max(lengths) > 1:
            self._token_time[replica].observe((now - first) / (max(lengths) - 1))
        self._prompt_length[replica].observe(len(request.prompt_token_ids))
        self._output_length[replica].observe(sum(lengths))
        self._longest[replica].observe(max(lengths))
        self._n[replica].observe(request.params.n)
        self._max_tokens[replica].observe(request.new.max_tokens)
