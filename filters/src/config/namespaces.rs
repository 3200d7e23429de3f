//! The `namespaces` section.

use schemars::JsonSchema;
use serde::Deserialize;

/// The lifecycle and provisioning of namespaces.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Namespaces {}
