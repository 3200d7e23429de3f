//! The apiserver's `continue` token, so that either side can serve the next page.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

const FORMAT: &str = "meta.k8s.io/v1";

/// Where a paged list goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContinueToken {
    /// The resourceVersion of the first page.
    pub version: u64,
    /// The [key](crate::Object::key) of the last object that was sent.
    pub after: String,
}

#[derive(Serialize, Deserialize)]
struct Encoded {
    v: String,
    rv: u64,
    start: String,
}

impl ContinueToken {
    /// Reads the token of a list of `namespace` (empty for all). `None` for any that only the
    /// apiserver can judge.
    pub fn decode(token: &str, namespace: &str) -> Option<Self> {
        let token: Encoded = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        let relative = token.start.strip_suffix('\0')?;
        // The apiserver's watch cache writes a leading slash, and its etcd layer does not.
        let relative = relative.strip_prefix('/').unwrap_or(relative);
        let is_clean = !relative
            .split('/')
            .any(|part| matches!(part, "" | "." | ".."));
        (token.v == FORMAT && token.rv > 0 && is_clean).then(|| Self {
            version: token.rv,
            after: crate::object::key(namespace, relative),
        })
    }

    /// The token for a list of `namespace` (empty for all).
    pub fn encode(&self, namespace: &str) -> String {
        let prefix = crate::object::key(namespace, "");
        let relative = self.after.strip_prefix(&prefix).unwrap_or(&self.after);
        let token = Encoded {
            v: FORMAT.to_owned(),
            rv: self.version,
            start: format!("{relative}\0"),
        };
        URL_SAFE_NO_PAD.encode(serde_json::to_vec(&token).unwrap_or_default())
    }
}
