//! The objects that the cases read, and the rights to do so.

use anyhow::Result;
use serde_json::{Value, json};

use super::settings::Settings;
use crate::dataset::{HOME, Loader};

/// Not the home namespace, whose ConfigMaps are counted.
const LARGE_NAMESPACE: &str = "kubeveil-bench-large";
pub const LARGE_CONFIG_MAPS: &str = "/api/v1/namespaces/kubeveil-bench-large/configmaps";
pub const LARGE_COUNT: usize = 400;
pub const LARGE_BYTES: usize = 100_000;
/// Not the home namespace, where each watch would begin with all the Secrets of the flood.
const WATCHED_NAMESPACE: &str = "kubeveil-bench-watched";
pub const SECRETS: &str = "/api/v1/namespaces/kubeveil-bench-watched/secrets";
const POD_TEMPLATE_COUNT: usize = 200;
const POD_TEMPLATE_BYTES: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Fixture {
    PodTemplates,
    LargeConfigMaps,
    SmallConfigMaps,
    Secret,
}

pub fn large_name(index: usize) -> String {
    format!("large-{index:03}")
}

/// Each call gives another content, as the apiserver ignores an update that changes nothing.
pub fn large_config_map(index: usize) -> Value {
    let mark = format!("{:016x}", fastrand::u64(..));
    json!({
        "metadata": {"name": large_name(index)},
        "data": {"text": mark.repeat(LARGE_BYTES / mark.len())},
    })
}

/// Its bulk is in a variable, as annotations may hold only 256 KiB.
fn pod_template(index: usize) -> Value {
    let env = json!([{"name": "TEXT", "value": "x".repeat(POD_TEMPLATE_BYTES)}]);
    json!({
        "metadata": {"name": large_name(index)},
        "template": {"spec": {"containers": [{"name": "server", "image": "server", "env": env}]}},
    })
}

impl Fixture {
    pub async fn load(self, loader: &Loader<'_>, settings: &Settings<'_>) -> Result<()> {
        match self {
            Self::PodTemplates => {
                let path = format!("/api/v1/namespaces/{HOME}/podtemplates");
                let object = |index| (path.clone(), pod_template(index));
                loader
                    .create("PodTemplates", 0..POD_TEMPLATE_COUNT, object)
                    .await
            }
            Self::LargeConfigMaps => {
                loader.namespaces(&[LARGE_NAMESPACE.to_owned()]).await?;
                let object = |index| (LARGE_CONFIG_MAPS.to_owned(), large_config_map(index));
                loader
                    .create("large ConfigMaps", 0..LARGE_COUNT, object)
                    .await
            }
            Self::SmallConfigMaps => loader.config_maps(settings.small_objects).await,
            // Its event shows that a watch is live.
            Self::Secret => {
                loader.namespaces(&[WATCHED_NAMESPACE.to_owned()]).await?;
                let object = |_| (SECRETS.to_owned(), json!({"metadata": {"name": HOME}}));
                loader.create("Secrets", 0..1, object).await
            }
        }
    }
}

pub async fn rights(loader: &Loader<'_>) -> Result<()> {
    let rules = json!([
        {"apiGroups": [""], "resources": ["podtemplates", "secrets"], "verbs": ["list", "watch"]},
    ]);
    loader.grant(&format!("{HOME}-overload"), rules).await
}
