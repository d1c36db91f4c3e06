//! What the server counts, for Prometheus. Anyone may read it, so it names no namespace and no token.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::disk_store::DiskStore;
use super::error::ServeError;

#[derive(Default)]
pub(super) struct Metrics {
    requests: Family<[(&'static str, &'static str); 3], Counter>,
    pub received: Counter,
    pub read: Counter,
    pub connections: Gauge,
}

impl Metrics {
    pub fn count(&self, protocol: &'static str, operation: &'static str, error: Option<&ServeError>) {
        let outcome = error.map_or("ok", ServeError::metric_label);
        self.requests.get_or_create(&[("protocol", protocol), ("operation", operation), ("outcome", outcome)]).inc();
    }

    pub fn text(&self, disk_store: &DiskStore) -> String {
        let mut registry = Registry::with_prefix("forge_cache");
        let totals = disk_store.totals();
        let counter = |value: u64| {
            let counter = Counter::<u64>::default();
            counter.inc_by(value);
            counter
        };
        registry.register("requests", "Requests", self.requests.clone());
        registry.register("received_bytes", "Bytes of uploads", self.received.clone());
        registry.register("read_bytes", "Bytes read from the disk to answer requests", self.read.clone());
        registry.register("damaged_blobs", "Blobs that were removed for having other bytes", counter(totals.damaged));
        registry.register("evictions", "Files that were removed to make room", counter(totals.evicted));
        registry.register("connections", "Open connections", self.connections.clone());
        for (name, help, value) in [
            ("files", "Blobs and entries", totals.files),
            ("stored_bytes", "The space that they take", totals.bytes),
            ("limit_bytes", "The most space that they may take", disk_store.limit),
        ] {
            let gauge = Gauge::<i64>::default();
            gauge.set(value.try_into().unwrap_or(i64::MAX));
            registry.register(name, help, gauge);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
