//! The counters as OpenMetrics text.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::{Stats, Traffic};

type Total = fn(Traffic) -> u64;

/// Keeps the library's traits out of the public API.
#[derive(Debug)]
struct Snapshot(Stats);

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let stats = &self.0;
        let totals: [(_, _, Total); 2] = [
            ("operations", "Messages and one-sided operations", |traffic| traffic.count),
            ("bytes", "Their payload", |traffic| traffic.bytes),
        ];
        for (name, help, total) in totals {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for on in &stats.transports {
                for (kind, protocol, traffic) in on.rows() {
                    let labels = [("transport", on.transport.name()), ("kind", kind), ("protocol", protocol)];
                    let labels = &labels[..if protocol.is_empty() { 2 } else { 3 }];
                    ConstCounter::new(total(traffic)).encode(family.encode_family(&labels)?)?;
                }
            }
        }
        let mut family = encoder.encode_descriptor("gpu_bytes", "GPU memory, by its way", None, MetricType::Counter)?;
        for (way, traffic) in stats.gpu_rows() {
            ConstCounter::new(traffic.bytes).encode(family.encode_family(&[("way", way)])?)?;
        }
        for (name, help, level) in [
            ("connections", "Open connections", stats.connections),
            ("requests", "Requests that are unfinished, or whose outcome has not been taken", stats.requests),
            ("posted_receives", "Receives that wait for a message", stats.posted_receives),
            ("queued_sends", "Operations that wait for room or credit", stats.queued_sends),
            ("unexpected_messages", "Messages that wait for a receive", stats.unexpected_messages),
            ("unexpected_bytes", "What those count against the budget", stats.unexpected_bytes),
        ] {
            ConstGauge::new(level as i64).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
        }
        let unhandled = encoder.encode_descriptor(
            "unhandled_messages",
            "Active messages that had no handler",
            None,
            MetricType::Counter,
        )?;
        ConstCounter::new(stats.unhandled_messages).encode(unhandled)
    }
}

impl Stats {
    /// A whole OpenMetrics document, for Prometheus to scrape. Every name begins with `rucx_`.
    pub fn to_openmetrics(&self) -> String {
        let (mut registry, mut document) = (Registry::with_prefix("rucx"), String::new());
        registry.register_collector(Box::new(Snapshot(self.clone())));
        text::encode(&mut document, &registry).expect("a string takes any text");
        document
    }
}

#[cfg(test)]
mod tests {
    use crate::{Context, Settings};

    #[test]
    fn the_document_has_what_the_worker_did() {
        let mut worker =
            Context::new(Settings::default().with("UCX_TLS", "self").unwrap()).unwrap().worker().build().unwrap();
        let (address, _waiting) = (worker.address(), worker.tag_recv(2, vec![0; 8]));
        let endpoint = worker.connect(&address).unwrap();
        worker.tag_send_blocking(endpoint, 1, b"12345").unwrap();
        worker.tag_recv_blocking(1, &mut [0; 5]).unwrap();
        let document = worker.stats().to_openmetrics();
        for line in [
            "# TYPE rucx_bytes counter",
            r#"rucx_bytes_total{transport="self",kind="sent",protocol="short"} 5"#,
            r#"rucx_operations_total{transport="self",kind="received"} 1"#,
            "rucx_posted_receives 1",
            "# EOF",
        ] {
            assert!(document.lines().any(|other| other == line), "{line} is not in\n{document}");
        }
    }
}
