//! Kubernetes Events about what the controllers did.

use kubeveil_filters::profiles::Live;
use serde_json::json;

use super::api::{Api, digest};
use crate::request::Resource;

impl Api<'_> {
    /// Records an Event. One with the same words and `occasion` is recorded once while it lasts,
    /// so a standing refusal causes no writes. Failing to record it stops nothing.
    pub async fn record_event(self, about: &Live, reason: &str, message: &str, occasion: &str) {
        let (uid, home) = (about.meta("uid"), about.meta("namespace"));
        let name = format!(
            "kubeveil.{}",
            digest(&json!([uid, reason, message, occasion]))
        );
        let namespace = if home.is_empty() { "default" } else { home };
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": about.0["apiVersion"], "kind": about.0["kind"],
                "namespace": home, "name": about.name(), "uid": uid,
            },
            "type": if reason.ends_with("Failed") || reason.ends_with("Refused") { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": "kubeveil"},
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        let events = Resource::new("", "v1", "events");
        let recorded = match self.get(&events.path(namespace, &name)).await {
            Ok(None) => (self.create(&events.path(namespace, ""), &event).await).map(drop),
            known => known.map(drop),
        };
        if let Err(error) = recorded {
            tracing::warn!("cannot record the Event {message:?}: {error}");
        }
    }
}
