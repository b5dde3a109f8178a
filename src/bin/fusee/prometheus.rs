//! Metrics in Prometheus's text format.

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle, PrometheusRecorder};

const BUCKET_SECONDS: [f64; 12] =
    [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0, 1800.0, 3600.0];

/// Installs the recorder of this process's metrics, and returns the handle that renders them.
pub fn install() -> anyhow::Result<PrometheusHandle> {
    let recorder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.build_recorder();
    let handle = recorder.handle();
    metrics::set_global_recorder(Escaping(recorder))?;
    Ok(handle)
}

/// Renders only the metrics that `record` sets.
pub fn render(record: impl FnOnce()) -> String {
    let recorder = Escaping(PrometheusBuilder::new().build_recorder());
    metrics::with_local_recorder(&recorder, record);
    recorder.0.handle().render()
}

/// A recorder that doubles the backslashes in label values. The exporter treats a backslash before a quote or another
/// backslash as an escape. Without this, the queues `a\b` and `a\\b` would get the same label, and Prometheus rejects a
/// duplicate series.
struct Escaping(PrometheusRecorder);

fn escaped(key: &Key) -> Key {
    let labels =
        key.labels().map(|label| Label::new(label.key().to_owned(), label.value().replace('\\', r"\\")));
    Key::from_parts(key.name().to_owned(), labels.collect::<Vec<_>>())
}

impl Recorder for Escaping {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_counter(name, unit, description);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_gauge(name, unit, description);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.describe_histogram(name, unit, description);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        self.0.register_counter(&escaped(key), metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.0.register_gauge(&escaped(key), metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.0.register_histogram(&escaped(key), metadata)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_mix_of_backslashes_and_quotes_is_escaped() {
        for number in 0..4_usize.pow(4) {
            let name: String = (0..4).map(|place| ['\\', '"', 'n', 'é'][number >> (2 * place) & 3]).collect();
            let text = super::render(|| metrics::gauge!("jobs", "queue" => name.clone()).set(1));
            // Rust and Prometheus escape these characters alike.
            assert!(text.contains(&format!("jobs{{queue={name:?}}} 1")), "{name}: {text}");
        }
    }
}
